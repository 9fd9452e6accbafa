"""Makes a request ready for the engine. This is the slow part, so it runs off the event loop."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from moeray.checkpoint.files import read_json
from moeray.engine.sampling.constraint import Constraint, Phase
from moeray.engine.sampling.penalties import Penalties
from moeray.engine.sampling.sampler import Sampler
from moeray.engine.sequence import EngineOutput, Sequence
from moeray.errors import InvalidRequest, MoerayError, StartupError
from moeray.grammar.matcher import Matcher
from moeray.text.chat.output_parser import OutputParser
from moeray.text.chat.tool_calls import PLAIN_LIST, ToolCallFormat
from moeray.text.detokenizer import Detokenizer
from moeray.text.grammars import Grammars
from moeray.text.output_processor import OutputProcessor
from moeray.text.prompts import ReadPrompt, check_fit, check_ids, read_prompt
from moeray.text.request import MAX_LOGPROBS, MAX_ROUTED, NEUTRAL_SAMPLING, GenerationRequest
from moeray.text.tokenizer import Tokenizer
from moeray.validation import describe

Report = Callable[[int, EngineOutput | MoerayError], object]  # takes the answer's index first


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    given = read_json(path) if path.exists() else {}
    try:
        request = GenerationRequest.model_validate(
            {name: given.get(name) for name in NEUTRAL_SAMPLING}
        )
    except ValidationError as error:
        raise StartupError(f"{path} is not valid: {describe(error)}") from None
    return request.model_dump(include=set(NEUTRAL_SAMPLING), exclude_none=True)


@dataclass(frozen=True)
class Prepared:
    """A request that is ready for the engine."""

    answers: list[OutputProcessor]  # the `n` to the first prompt, then those to the next
    matcher: Matcher | None  # close it when they have ended


@dataclass(frozen=True)
class InputProcessor:
    """Checks a request against the model, and makes its sequences."""

    tokenizer: Tokenizer
    grammars: Grammars
    defaults: Mapping[str, Any]
    vocab_size: int
    max_model_len: int
    assignments: int = 0  # of one token, over all layers

    def prepare(
        self, request: GenerationRequest, report: Report, cancelled: threading.Event
    ) -> Prepared:
        """It gives up soon after `cancelled` is set."""
        check_ids([*request.logit_bias, *request.stop_token_ids], self.vocab_size)
        prompts = []
        for given in request.prompts:
            if cancelled.is_set():
                raise CancelledError
            prompt = read_prompt(self.tokenizer, given, request, self.max_model_len, cancelled)
            check_fit(prompt.tokens, request.max_tokens, self.max_model_len)
            check_ids(prompt.tokens, self.vocab_size)
            prompts.append(prompt)
        self._check_details(request, request.n * sum(len(prompt.tokens) for prompt in prompts))
        matcher = self.grammars.compile(request, self._tool_call_format(request), cancelled)

        stop_tokens = frozenset(request.stop_token_ids)
        end_tokens = (
            stop_tokens if request.ignore_eos else stop_tokens | self.tokenizer.eos_token_ids
        )
        hidden_stops = self.tokenizer.hidden_tokens_in(request.stop)
        answers, identity = [], object()
        for index in range(len(prompts) * request.n):
            prompt = prompts[index // request.n]
            room = self.max_model_len - len(prompt.tokens)
            sequence = Sequence(
                tokens=list(prompt.tokens),
                max_tokens=room if request.max_tokens is None else min(request.max_tokens, room),
                sampler=self._sampler(request, prompt, index, matcher),
                report=partial(report, index),
                end_tokens=end_tokens,
                logprobs=request.logprobs,
                prompt_logprobs=request.prompt_logprobs,
                wants_routing=request.routed_experts,
                cache_salt=request.cache_salt,
                request=identity,
            )
            text = Detokenizer(self.tokenizer.decode, prompt.tokens, request.stop, hidden_stops)
            parser = self._parser(request, prompt)
            answers.append(
                OutputProcessor(index, sequence, self.tokenizer, text, parser, stop_tokens)
            )
        return Prepared(answers, matcher)

    def _check_details(self, request: GenerationRequest, tokens: int) -> None:
        """What is reported on the prompts' `tokens` is all in memory at once."""
        if (
            request.prompt_logprobs is not None
            and tokens * (1 + request.prompt_logprobs) > MAX_LOGPROBS
        ):
            raise InvalidRequest(f"The prompts would have more than {MAX_LOGPROBS:,} logprobs.")
        if request.routed_experts and tokens * self.assignments > MAX_ROUTED:
            raise InvalidRequest(f"The prompts would have more than {MAX_ROUTED:,} routed experts.")

    def _sampler(
        self, request: GenerationRequest, prompt: ReadPrompt, index: int, matcher: Matcher | None
    ) -> Sampler:
        given = request.model_dump(include=set(NEUTRAL_SAMPLING), exclude_none=True)
        rule: Any = {
            **NEUTRAL_SAMPLING,
            "temperature": request.default_temperature,
            **self.defaults,
            **given,
        }
        strengths = (
            rule.pop("repetition_penalty"),
            request.presence_penalty,
            request.frequency_penalty,
        )
        if request.logit_bias or strengths != (1, 0, 0):
            rule["penalties"] = Penalties(
                self.vocab_size, prompt.tokens, request.logit_bias, *strengths
            )
        if matcher:
            rule["constraint"] = self._constraint(matcher, index, request, prompt)
        return Sampler(**rule, seed=request.seed, stream=index % request.n)

    def _constraint(
        self, matcher: Matcher, index: int, request: GenerationRequest, prompt: ReadPrompt
    ) -> Constraint:
        ends = [token for token in self.tokenizer.eos_token_ids if token < self.vocab_size]
        calls = self.grammars.opening_tokens(self._tool_call_format(request)).values()
        if not (reasoning_markers := prompt.reasoning_markers):
            return Constraint(matcher, index, ends, calls)
        unopened: Phase = "must reason" if reasoning_markers.answer_opening else "may reason"
        phase = "reasoning" if prompt.opened else unopened
        opening, closing = map(
            self.tokenizer.encode_marker, (reasoning_markers.opening, reasoning_markers.closing)
        )
        return Constraint(matcher, index, ends, calls, phase, opening, closing)

    def _tool_call_format(self, request: GenerationRequest) -> ToolCallFormat | None:
        if request.requires_tool_call:
            return PLAIN_LIST
        template = self.tokenizer.template
        return template.tool_call_format if template and request.callable_tools else None

    def _parser(self, request: GenerationRequest, prompt: ReadPrompt) -> OutputParser:
        tools = {tool.name: tool for tool in request.callable_tools}
        max_tool_calls = None if request.parallel_tool_calls else 1
        return OutputParser(
            prompt.reasoning_markers,
            prompt.opened,
            self._tool_call_format(request),
            tools,
            max_tool_calls,
        )
