"""Makes a request ready for the engine. This is slow, so a server does it off its event loop."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path

from moeray.engine.sampling.constraint import Constraint, Phase
from moeray.engine.sequence import EngineOutput, Sequence
from moeray.errors import InvalidRequest, MoerayError
from moeray.grammar.matcher import Matcher
from moeray.model.spec import ModelSpec
from moeray.text.chat.output_parser import OutputParser
from moeray.text.chat.tool_calls import PLAIN_LIST, ToolCallFormat
from moeray.text.detokenizer import Detokenizer
from moeray.text.grammars import Grammars
from moeray.text.output_processor import OutputProcessor
from moeray.text.prompts import TokenizedPrompt, check_fit, check_ids, tokenize_prompt
from moeray.text.request import MAX_LOGPROBS, MAX_ROUTED, MAX_VALUES, GenerationRequest
from moeray.text.sampling import new_sampler, read_sampling_defaults, with_defaults
from moeray.text.tokenizer import load_tokenizer

IndexedOutput = tuple[int, EngineOutput | MoerayError]  # with the index of its answer


@dataclass(frozen=True)
class ProcessedRequest:
    """A request that is ready for the engine. Close it when its answers have ended."""

    answers: list[OutputProcessor]  # the `n` to the first prompt, then those to the next
    matcher: Matcher | None

    @property
    def sequences(self) -> list[Sequence]:
        return [answer.sequence for answer in self.answers]

    def close(self) -> None:
        if self.matcher:
            self.matcher.close()


class InputProcessor:
    """Checks requests against one model, tokenises them, and makes their sequences.

    Any thread may use it. A call gives up soon after its `cancelled` is set.
    """

    def __init__(
        self, folder: Path, spec: ModelSpec, max_model_len: int, lazy: bool = False
    ) -> None:
        """`folder` has the checkpoint's tokenizer and configs. `lazy` is that of `Grammars`."""
        self.tokenizer = load_tokenizer(folder)
        self.grammars = Grammars(self.tokenizer, spec.vocab_size, lazy=lazy)
        self.max_model_len = max_model_len
        self._sampling_defaults = read_sampling_defaults(folder)
        self._vocab_size = spec.vocab_size
        self._experts_per_token = len(spec.moe_layers) * spec.experts.top_k

    def tokenize(
        self, request: GenerationRequest, cancelled: threading.Event, add_special: bool = True
    ) -> list[int]:
        """The token ids of its first prompt, even if that is too long for the model."""
        prompt = tokenize_prompt(
            self.tokenizer, request, request, MAX_VALUES, cancelled, add_special
        )
        if len(prompt.token_ids) > MAX_VALUES:
            raise InvalidRequest(f"The text has more than {MAX_VALUES:,} tokens.")
        return prompt.token_ids

    def detokenize(self, token_ids: list[int]) -> str:
        check_ids(token_ids, self._vocab_size)
        return self.tokenizer.decode(token_ids, special=True)

    def check_options(self, request: GenerationRequest) -> None:
        check_ids([*request.logit_bias, *request.stop_token_ids], self._vocab_size)

    def check_prompts(
        self, request: GenerationRequest, cancelled: threading.Event
    ) -> list[TokenizedPrompt]:
        """Tokenise its prompts, and refuse it if the model cannot answer them."""
        self.check_options(request)
        prompts = []
        for given in request.prompts:
            if cancelled.is_set():
                raise CancelledError
            prompt = tokenize_prompt(self.tokenizer, given, request, self.max_model_len, cancelled)
            check_fit(prompt.token_ids, request.max_tokens, self.max_model_len)
            check_ids(prompt.token_ids, self._vocab_size)
            prompts.append(prompt)
        self._check_details(request, request.n * sum(len(each.token_ids) for each in prompts))
        return prompts

    def process(
        self,
        request: GenerationRequest,
        prompts: list[TokenizedPrompt],
        on_output: Callable[[IndexedOutput], object],
        cancelled: threading.Event,
        first_index: int = 0,
        request_id: Hashable = None,
    ) -> ProcessedRequest:
        """Compile any grammar, and make `n` sequences for each of the checked `prompts`.

        A request can be processed in parts, which then have the same `request_id`.
        """
        request_id = request_id or object()
        matcher = self.grammars.compile(request, self._tool_call_format(request), cancelled)
        options = with_defaults(request, self._sampling_defaults)
        stop_tokens = end_tokens = frozenset(request.stop_token_ids)
        if not request.ignore_eos:
            end_tokens |= self.tokenizer.eos_token_ids
        hidden_stops = self.tokenizer.hidden_tokens_in(request.stop)

        def answer(index: int, prompt: TokenizedPrompt, stream: int) -> OutputProcessor:
            token_ids = prompt.token_ids
            room = self.max_model_len - len(token_ids)
            constraint = self._constraint(matcher, index, request, prompt) if matcher else None
            sequence = Sequence(
                token_ids=list(token_ids),
                max_tokens=room if request.max_tokens is None else min(request.max_tokens, room),
                sampler=new_sampler(
                    request, options, token_ids, self._vocab_size, stream, constraint
                ),
                on_output=lambda output: on_output((index, output)),
                end_tokens=end_tokens,
                logprobs=request.logprobs,
                prompt_logprobs=request.prompt_logprobs,
                wants_routing=request.routed_experts,
                cache_salt=request.cache_salt,
                request_id=request_id,
            )
            text = Detokenizer(self.tokenizer.decode, token_ids, request.stop, hidden_stops)
            parser = self._parser(request, prompt)
            return OutputProcessor(index, sequence, self.tokenizer, text, parser, stop_tokens)

        answers = [
            answer(first_index + number * request.n + stream, prompt, stream)
            for number, prompt in enumerate(prompts)
            for stream in range(request.n)
        ]
        return ProcessedRequest(answers, matcher)

    def _check_details(self, request: GenerationRequest, num_tokens: int) -> None:
        """What is reported on the prompts' tokens is all in memory at once."""
        top = request.prompt_logprobs
        if top is not None and num_tokens * (1 + top) > MAX_LOGPROBS:
            raise InvalidRequest(f"The prompts would have more than {MAX_LOGPROBS:,} logprobs.")
        if request.routed_experts and num_tokens * self._experts_per_token > MAX_ROUTED:
            raise InvalidRequest(f"The prompts would have more than {MAX_ROUTED:,} routed experts.")

    def _constraint(
        self, matcher: Matcher, index: int, request: GenerationRequest, prompt: TokenizedPrompt
    ) -> Constraint:
        ends = [token for token in self.tokenizer.eos_token_ids if token < self._vocab_size]
        calls = self.grammars.opening_tokens(self._tool_call_format(request)).values()
        if not (markers := prompt.reasoning_markers):
            return Constraint(matcher, index, ends, calls)
        phase: Phase = "may reason"
        if prompt.ends_in_reasoning:
            phase = "reasoning"
        elif markers.answer_opening:
            phase = "must reason"
        opening = self.tokenizer.encode_marker(markers.opening)
        closing = self.tokenizer.encode_marker(markers.closing)
        return Constraint(matcher, index, ends, calls, phase, opening, closing)

    def _tool_call_format(self, request: GenerationRequest) -> ToolCallFormat | None:
        if request.requires_tool_call:
            return PLAIN_LIST
        template = self.tokenizer.template
        return template.tool_call_format if template and request.callable_tools else None

    def _parser(self, request: GenerationRequest, prompt: TokenizedPrompt) -> OutputParser:
        tools = {tool.name: tool for tool in request.callable_tools}
        max_tool_calls = None if request.parallel_tool_calls else 1
        return OutputParser(
            prompt.reasoning_markers,
            prompt.ends_in_reasoning,
            self._tool_call_format(request),
            tools,
            max_tool_calls,
        )
