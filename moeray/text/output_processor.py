"""One of a request's answers: its sequence in the engine, and the pieces that it makes of that."""

from collections.abc import Collection

from moeray.engine.sampling.sampler import Score
from moeray.engine.sequence import EngineOutput, Sequence
from moeray.results import Generation, TokenLogprob
from moeray.text.chat.output_parser import OutputParser
from moeray.text.detokenizer import Detokenizer
from moeray.text.tokenizer import Tokenizer


class OutputProcessor:
    """Turns one sequence's updates into text, reasoning and tool calls."""

    def __init__(
        self,
        index: int,
        sequence: Sequence,
        tokenizer: Tokenizer,
        text: Detokenizer,
        parser: OutputParser,
        stop_tokens: Collection[int],
    ) -> None:
        self.sequence = sequence
        self.heard_at: float | None = None  # when its last piece was made
        self.finished = False
        self._index = index
        self._tokenizer = tokenizer
        self._text = text
        self._stop_tokens = stop_tokens
        self._parser = parser

    def piece(self, update: EngineOutput) -> Generation:
        tokens = [] if update.token is None else [update.token]
        shown = [] if update.token in self._stop_tokens else tokens
        text = self._text.push(shown, last=update.finish_reason is not None)
        reason = "stop" if self._text.stopped else update.finish_reason
        self.finished = reason is not None
        parts = self._parser.push(text, self.finished)
        return Generation(
            index=self._index,
            text=parts.text,
            reasoning=parts.reasoning,
            tool_calls=parts.tool_calls,
            token_ids=tokens,
            prompt_tokens=self.sequence.num_prompt_tokens,
            cached_tokens=self.sequence.num_cached_tokens,
            finish_reason="tool_calls" if parts.tool_calls and reason == "stop" else reason,
            logprobs=[self._logprob(token, update.score) for token in tokens if update.score],
            routed_experts=update.routing,
        )

    def prompt_logprobs(self, first: EngineOutput) -> list[TokenLogprob]:
        prompt = self.sequence.tokens[: self.sequence.num_prompt_tokens]
        return list(map(self._logprob, prompt, [None, *first.prompt_scores]))

    def _logprob(self, token: int, score: Score | None) -> TokenLogprob:
        name = self._tokenizer.token_text
        if score is None:
            return TokenLogprob(token, name(token), None)
        top = tuple(TokenLogprob(other, name(other), logprob) for other, logprob in score.top)
        return TokenLogprob(token, name(token), score.logprob, top)
