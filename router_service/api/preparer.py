"""Makes a request ready for the engine. This is the slow part, so it runs off the event loop."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from llguidance import LLMatcher
from pydantic import ValidationError

from moeray.checkpoint.files import read_json
from moeray.errors import InvalidRequest, MoerayError, StartupError
from moeray.validation import describe
from router_service.api.answer import Answer
from router_service.api.chat.calls import PLAIN_LIST, CallFormat
from router_service.api.chat.reader import Reader
from router_service.api.grammars import Grammars
from router_service.api.prompts import ReadPrompt, check_fit, check_ids, read_prompt
from router_service.api.request import GenerationRequest
from router_service.api.tokenizer import Tokenizer
from router_service.engine.constraint import Constraint, Phase
from router_service.engine.penalties import Penalties
from router_service.engine.sampling import Sampler
from router_service.engine.sequence import Sequence, Update

Report = Callable[[int, Update | MoerayError], object]  # takes the answer's index first

MAX_LOGPROBS, MAX_ROUTED = 1 << 19, 1 << 25

_NEUTRAL = {"temperature": None, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    given = read_json(path) if path.exists() else {}
    try:
        request = GenerationRequest.model_validate({name: given.get(name) for name in _NEUTRAL})
    except ValidationError as error:
        raise StartupError(f"{path} is not valid: {describe(error)}") from None
    return request.model_dump(include=set(_NEUTRAL), exclude_none=True)


@dataclass(frozen=True)
class Preparer:
    tokenizer: Tokenizer
    grammars: Grammars
    defaults: Mapping[str, Any]
    vocabulary: int
    max_model_len: int
    assignments: int = 0  # of one token, over all layers

    def prepare(self, request: GenerationRequest, report: Report) -> list[Answer]:
        """The `n` answers to the first prompt, then those to the next."""
        check_ids(list(request.logit_bias), self.vocabulary)
        prompts = []
        for given in request.prompts:
            prompts.append(read_prompt(self.tokenizer, given, request, self.max_model_len))
            check_fit(prompts[-1].tokens, request.max_tokens, self.max_model_len)
            check_ids(prompts[-1].tokens, self.vocabulary)
        self._check_details(request, request.n * sum(len(prompt.tokens) for prompt in prompts))
        matcher = self.grammars.compile(request)

        answers, identity = [], object()
        for index in range(len(prompts) * request.n):
            prompt = prompts[index // request.n]
            room = self.max_model_len - len(prompt.tokens)
            sequence = Sequence(
                tokens=list(prompt.tokens),
                max_tokens=room if request.max_tokens is None else request.max_tokens,
                sampler=self._sampler(request, prompt, index % request.n, matcher),
                report=partial(report, index),
                end_tokens=frozenset() if request.ignore_eos else self.tokenizer.end_tokens,
                logprobs=request.logprobs,
                prompt_logprobs=request.prompt_logprobs,
                wants_routing=request.routed_experts,
                salt=request.cache_salt,
                request=identity,
            )
            reader = self._reader(request, prompt)
            answers.append(Answer(index, sequence, self.tokenizer, request.stop, reader))
        return answers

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
        self, request: GenerationRequest, prompt: ReadPrompt, number: int, matcher: LLMatcher | None
    ) -> Sampler:
        given = request.model_dump(include=set(_NEUTRAL), exclude_none=True)
        rule: Any = {**_NEUTRAL, "temperature": request.usual_temperature, **self.defaults, **given}
        strengths = (
            rule.pop("repetition_penalty"),
            request.presence_penalty,
            request.frequency_penalty,
        )
        if request.logit_bias or strengths != (1, 0, 0):
            rule["penalties"] = Penalties(
                self.vocabulary, prompt.tokens, request.logit_bias, *strengths
            )
        if matcher:
            rule["constraint"] = self._constraint(matcher.deep_copy(), request, prompt)
        return Sampler(**rule, seed=request.seed, stream=number)

    def _constraint(
        self, matcher: LLMatcher, request: GenerationRequest, prompt: ReadPrompt
    ) -> Constraint:
        def encode(marker: str) -> list[int]:
            return self.tokenizer.encode(marker, len(marker), add_special=False)

        ends = [token for token in self.tokenizer.end_tokens if token < self.vocabulary]
        format, thinking = self._call_format(request), prompt.thinking
        calls = [
            tokens[0]
            for tokens in map(encode, format.openings if format else ())
            if len(tokens) == 1
        ]
        if not thinking:
            return Constraint(matcher, ends, calls)
        unopened: Phase = "must reason" if thinking.instead else "may reason"
        phase = "reasoning" if prompt.opened else unopened
        return Constraint(
            matcher, ends, calls, phase, encode(thinking.opening), encode(thinking.closing)
        )

    def _call_format(self, request: GenerationRequest) -> CallFormat | None:
        if request.must_call:
            return PLAIN_LIST
        template = self.tokenizer.template
        return template.call_format if template and request.callable_tools else None

    def _reader(self, request: GenerationRequest, prompt: ReadPrompt) -> Reader:
        tools = {tool.name: tool for tool in request.callable_tools}
        most_calls = None if request.parallel_tool_calls else 1
        return Reader(prompt.thinking, prompt.opened, self._call_format(request), tools, most_calls)
