"""Turns the engine's outputs into the deltas of an answer."""

from collections.abc import Collection

from moeray.engine.sampling.sampler import Score
from moeray.engine.sequence import EngineOutput, Sequence
from moeray.results import Generation, TokenLogprob
from moeray.text.chat.output_parser import OutputParser
from moeray.text.detokenizer import Detokenizer
from moeray.text.tokenizer import Tokenizer


class OutputProcessor:
    """One answer to a request: its sequence, and the text, reasoning and tool calls made of that.

    A stop string finishes it without the engine's knowledge. The caller then aborts the sequence,
    and drops any outputs that the engine has run ahead with.
    """

    def __init__(
        self,
        index: int,
        sequence: Sequence,
        tokenizer: Tokenizer,
        detokenizer: Detokenizer,
        parser: OutputParser,
        stop_tokens: Collection[int],
    ) -> None:
        self.index = index
        self.sequence = sequence
        self.is_started = False
        self.is_finished = False
        self._tokenizer = tokenizer
        self._detokenizer = detokenizer
        self._parser = parser
        self._stop_tokens = stop_tokens

    @property
    def owes_prompt_logprobs(self) -> bool:
        """Whether the next delta has them. For a long prompt that makes it slow to build."""
        return not self.is_started and self.sequence.prompt_logprobs is not None

    def process(self, output: EngineOutput) -> Generation:
        """The delta for the sequence's next output."""
        token_ids = [] if output.token_id is None else [output.token_id]
        shown = [] if output.token_id in self._stop_tokens else token_ids
        text = self._detokenizer.push(shown, last=output.finish_reason is not None)
        reason = "stop" if self._detokenizer.stopped else output.finish_reason
        parts = self._parser.push(text, reason is not None)
        if parts.tool_calls and reason == "stop":
            reason = "tool_calls"
        prompt_logprobs = self._prompt_logprobs(output) if self.owes_prompt_logprobs else []
        self.is_started = True
        self.is_finished = reason is not None
        return Generation(
            index=self.index,
            text=parts.text,
            reasoning=parts.reasoning,
            tool_calls=parts.tool_calls,
            token_ids=token_ids,
            prompt_tokens=self.sequence.num_prompt_tokens,
            cached_tokens=self.sequence.num_cached_tokens,
            finish_reason=reason,
            logprobs=[self._logprob(token, output.score) for token in token_ids if output.score],
            prompt_logprobs=prompt_logprobs,
            routed_experts=output.routing,
        )

    def _prompt_logprobs(self, first: EngineOutput) -> list[TokenLogprob]:
        prompt = self.sequence.token_ids[: self.sequence.num_prompt_tokens]
        return list(map(self._logprob, prompt, [None, *first.prompt_scores]))

    def _logprob(self, token: int, score: Score | None) -> TokenLogprob:
        text_of = self._tokenizer.token_text
        if score is None:
            return TokenLogprob(token, text_of(token), None)
        top = tuple(TokenLogprob(other, text_of(other), logprob) for other, logprob in score.top)
        return TokenLogprob(token, text_of(token), score.logprob, top)
