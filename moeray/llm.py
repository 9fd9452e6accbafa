"""Offline inference: the server's engine in the caller's own process."""

import gc
import os
import re
import threading
import time
import weakref
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import Any, Self, Unpack

import torch
from pydantic import ValidationError
from tqdm import tqdm

from moeray.client.options import ChatOptions, Options, Prompt
from moeray.client.requests import building_request, check_one_answer, check_prompt_list
from moeray.engine.engine import Engine
from moeray.errors import InvalidRequest, MoerayError, StartupError, Unavailable
from moeray.grammar.matcher import Matcher
from moeray.local_engine import start_local_engine
from moeray.machine import release_freed_memory
from moeray.results import Generation
from moeray.settings import DEFAULT_MODEL, EngineSettings
from moeray.text.input_processor import IndexedOutput, InputProcessor
from moeray.text.output_processor import OutputProcessor
from moeray.text.prompts import TokenizedPrompt
from moeray.text.request import GenerationRequest
from moeray.text.translation import request_from_options
from moeray.v1 import inference_pb2 as pb
from moeray.validation import describe

_NEVER = threading.Event()  # a caller cancels by KeyboardInterrupt instead
_LIVENESS_SECONDS = 0.2
_ANY_PROMPT = [{"role": "user"}]  # with which options can be checked alone


class LLM:
    """A model that generates in this process, with no server and no Ray.

    `model` is a hub name or a folder. `settings` are the engine's flags by their Python names, such
    as `quantize="int8"`. The methods are those of `Client`, and give the same bits as a server on
    the same kind of device. Threads may share it, and their requests are batched together.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        self.settings = _validate({"model": os.fspath(model), **settings})
        self._parts: tuple[Engine, InputProcessor] | None
        try:
            with torch.device("cpu"), torch.autocast("cpu", enabled=False):  # not the caller's
                self._parts = start_local_engine(self.settings)
        except StartupError as error:
            error.args = (_with_python_names(str(error)),)
            raise
        self.max_model_len = self._input_processor.max_model_len
        self._shut_down = weakref.finalize(self, _shut_down, *self._parts)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        """Continue text or token ids, or answer chat messages."""
        check_one_answer(options)
        return self.generate_many([prompt], **options)[0]

    def generate_many(
        self, prompts: Sequence[Prompt], *, use_tqdm: bool = True, **options: Unpack[Options]
    ) -> list[Generation]:
        """The `n` answers to the first of `prompts`, then those to the next.

        There may be any number of prompts, and all are checked before the first one runs. With more
        than one answer it shows a progress bar on standard error, unless `use_tqdm` is False.
        """
        request = request_from_options([_ANY_PROMPT], options)
        self._input_processor.check_options(request)
        tokenized = self._check_prompts(prompts, options)
        total = len(tokenized) * request.n
        answers: dict[int, Generation] = {}
        unfinished: dict[int, list[Generation]] = {}
        num_tokens, started = 0, time.perf_counter()
        with (
            tqdm(total=total, unit="answer", disable=not use_tqdm or total == 1) as progress,
            closing(self._deltas(request, tokenized)) as deltas,
        ):
            for delta in deltas:
                unfinished.setdefault(delta.index, []).append(delta)
                num_tokens += len(delta.token_ids)
                rate = num_tokens / (time.perf_counter() - started)
                progress.set_postfix_str(f"{rate:.0f} tokens/s", refresh=False)
                if delta.finish_reason:
                    answers[delta.index] = Generation.join(unfinished.pop(delta.index))
                    progress.update()
        return [answers[index] for index in range(total)]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Generation]:
        """Like `generate`, a token at a time. Closing the generator cancels the request."""
        request = request_from_options([prompt], options)
        yield from self._deltas(request, self._input_processor.check_prompts(request, _NEVER))

    def tokenize(self, prompt: Prompt, **options: Unpack[ChatOptions]) -> list[int]:
        """The tokens that `generate` would start from."""
        request = request_from_options([prompt], options, pb.TokenizeRequest)
        return self._input_processor.tokenize(request, _NEVER)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """Their text, with any special tokens."""
        with building_request():
            message = pb.DetokenizeRequest(token_ids=token_ids)
        return self._input_processor.detokenize(list(message.token_ids))

    def close(self) -> None:
        """Stop the engine, and free the model's memory. Calls that are under way fail."""
        self._shut_down()
        self._parts = None
        gc.collect()
        release_freed_memory()
        torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # No method keeps the engine in a local variable: a notebook holds on to the last traceback's
    # frames, and they would keep the weights from being freed.
    @property
    def _engine(self) -> Engine:
        return self._require_open()[0]

    @property
    def _input_processor(self) -> InputProcessor:
        return self._require_open()[1]

    def _require_open(self) -> tuple[Engine, InputProcessor]:
        if self._parts is None:
            raise Unavailable("This LLM is closed.")
        return self._parts

    def _check_prompts(self, prompts: Sequence[Prompt], options: Options) -> list[TokenizedPrompt]:
        check_prompt_list(prompts)
        tokenized = []
        for number, prompt in enumerate(prompts):
            try:
                request = request_from_options([prompt], options)
                tokenized += self._input_processor.check_prompts(request, _NEVER)
            except InvalidRequest as error:
                raise _about_prompt(error, number, len(prompts)) from None
        return tokenized

    def _deltas(
        self, request: GenerationRequest, prompts: list[TokenizedPrompt]
    ) -> Generator[Generation]:
        """Keeps the engine full, but makes sequences only as their turn comes near."""
        outputs: SimpleQueue[IndexedOutput] = SimpleQueue()
        running: dict[int, OutputProcessor] = {}
        # Each part of the prompts has its own grammar worker, which ends with its last sequence.
        matchers: weakref.WeakSet[Matcher] = weakref.WeakSet()
        part_size = max(self.settings.max_running // request.n, 1)
        request_id = object()

        def start_part(first: int) -> None:
            part = self._input_processor.process(
                request,
                prompts[first : first + part_size],
                outputs.put,
                _NEVER,
                first_index=first * request.n,
                request_id=request_id,
            )
            if part.matcher:
                matchers.add(part.matcher)
            running.update((answer.index, answer) for answer in part.answers)
            self._engine.add(*part.sequences)

        parts_left = deque(range(0, len(prompts), part_size))
        try:
            while running or parts_left:
                if parts_left and len(running) <= self.settings.max_running:
                    start_part(parts_left.popleft())
                    continue
                index, output = self._next_output(outputs)
                if index not in running:  # the engine ran ahead of a stop string
                    continue
                if isinstance(output, MoerayError):
                    raise _about_prompt(output, index // request.n, len(prompts))
                delta = running[index].process(output)
                if delta.finish_reason:
                    self._engine.abort(running.pop(index).sequence)
                yield delta
        finally:
            with suppress(Unavailable):  # it is closed
                self._engine.abort(*(answer.sequence for answer in running.values()))
            running.clear()
            for matcher in list(matchers):
                matcher.close()

    def _next_output(self, outputs: SimpleQueue[IndexedOutput]) -> IndexedOutput:
        while True:
            with suppress(Empty):
                return outputs.get(timeout=_LIVENESS_SECONDS)
            if not self._engine.is_running:
                raise Unavailable(
                    "The engine has stopped: it was closed, its GPU failed, or this process was "
                    "forked. Make a new LLM."
                )


def _about_prompt(error: MoerayError, number: int, num_prompts: int) -> MoerayError:
    """A copy that names the prompt, if there are several. Other calls may have the same error."""
    named = type(error).__new__(type(error))
    named.args = (f"prompts[{number}]: {error}",) if num_prompts > 1 else error.args
    return named


def _shut_down(engine: Engine, input_processor: InputProcessor) -> None:
    engine.stop()
    input_processor.grammars.close()


def _validate(given: dict[str, Any]) -> EngineSettings:
    if unknown := given.keys() - EngineSettings.model_fields.keys():
        names = ", ".join(sorted(EngineSettings.model_fields.keys() - {"model"}))
        raise StartupError(f"LLM has no setting {min(unknown)!r}. It has {names}.")
    try:
        return EngineSettings(**given)
    except ValidationError as error:
        raise StartupError(f"Bad setting: {describe(error)}") from None


def _with_python_names(message: str) -> str:
    """The engine's errors name settings by their flags."""

    def rename(flag: re.Match[str]) -> str:
        name = flag[1].replace("-", "_")
        return name if name in EngineSettings.model_fields else flag[0]

    return re.sub(r"(?<!\S)--([a-z][a-z-]*)", rename, message)
