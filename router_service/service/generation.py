"""What the router does for a request to generate, whichever protocol brought it."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from moeray.engine.engine import Engine
from moeray.engine.sequence import EngineOutput
from moeray.errors import MoerayError, Timeout
from moeray.results import Generation
from moeray.text.input_processor import IndexedOutput, InputProcessor, ProcessedRequest
from moeray.text.output_processor import OutputProcessor
from moeray.text.request import LARGE_SIZE, MAX_LOGPROBS, GenerationRequest
from router_service.metrics.requests import RequestMetrics
from router_service.service.admission import Admission
from router_service.service.request_log import RequestRecord
from router_service.service.whole_answers import WholeAnswers
from router_service.service.workers import Queue, WorkerThreads

Result = TypeVar("Result")

UNREAD_SECONDS = 60.0


@dataclass(frozen=True)
class GenerationService:
    """The engine's asyncio front. Anything slow goes to the engine's thread or to a worker's."""

    input_processor: InputProcessor
    engine: Engine
    admission: Admission
    metrics: RequestMetrics
    workers: WorkerThreads

    async def generate(
        self, request: GenerationRequest, record: RequestRecord | None = None
    ) -> AsyncGenerator[Generation]:
        """One delta for each token of each answer. Closing the generator aborts the request."""
        record = record or RequestRecord()
        loop = asyncio.get_running_loop()
        arrived = time.perf_counter()
        max_unread = MAX_LOGPROBS // (1 + (request.logprobs or 0))
        outputs: asyncio.Queue[IndexedOutput] = asyncio.Queue()
        last_delta_at: dict[int, float] = {}  # for each answer

        with ExitStack() as resources:
            resources.enter_context(self.admission.admit(len(request.prompts) * request.n))
            processed = await self._process(request, outputs)
            resources.callback(processed.close)
            resources.callback(self.engine.abort, *processed.sequences)
            self.engine.add(*processed.sequences)

            unfinished = len(processed.answers)
            while True:
                index, output = await outputs.get()
                answer = processed.answers[index]
                if answer.is_finished:  # the engine ran ahead of a stop string
                    continue
                is_first = not answer.is_started
                delta = await self._delta(answer, output)

                now = time.perf_counter()
                waited = now - last_delta_at.get(index, arrived)
                last_delta_at[index] = now
                self.metrics.record_delta(delta, is_first, waited, now - arrived)
                record.add_delta(delta, counts_prompt=is_first and index % request.n == 0)
                if answer.is_finished:
                    unfinished -= 1
                if not unfinished:
                    break

                giving_up = loop.call_later(UNREAD_SECONDS, resources.close)
                try:
                    yield delta
                finally:
                    giving_up.cancel()
                if loop.time() >= giving_up.when() - 0.01:
                    raise Timeout(f"The client did not read for {UNREAD_SECONDS:g} s.")
                if outputs.qsize() > max_unread:
                    raise Timeout(f"The client has left over {max_unread:,} tokens unread.")
        yield delta  # the last, once the request's place is free for the client's next

    async def complete(self, request: GenerationRequest, record: RequestRecord) -> WholeAnswers:
        """The same answers, when all have ended."""
        processor = self.input_processor
        answers = WholeAnswers(request, processor.max_model_len, processor.tokenizer.token_text)
        async with aclosing(self.generate(request, record)) as deltas:
            async for delta in deltas:
                answers.add(delta)
        return answers

    async def tokenize(self, request: GenerationRequest, add_special: bool = True) -> list[int]:
        """The tokens that `generate` would start from."""
        tokenize = partial(self.input_processor.tokenize, request, add_special=add_special)
        with self.admission.admit():
            return await self._run_cancellable(request, tokenize)

    async def detokenize(self, token_ids: list[int]) -> str:
        detokenize = partial(self.input_processor.detokenize, token_ids)
        with self.admission.admit():
            return await self.workers.run(detokenize, _queue_for(len(token_ids)))

    async def read_again(self, request: GenerationRequest, read: Callable[[], Result]) -> Result:
        """Run `read`, which goes over the prompts of a request that has been admitted."""
        return await self.workers.run(read, _queue_for(request.size))

    async def _process(
        self, request: GenerationRequest, outputs: asyncio.Queue[IndexedOutput]
    ) -> ProcessedRequest:
        loop = asyncio.get_running_loop()

        def on_output(output: IndexedOutput) -> None:
            with suppress(RuntimeError):  # an aborted request's last step can outlast the loop
                loop.call_soon_threadsafe(outputs.put_nowait, output)

        def process(cancelled: threading.Event) -> ProcessedRequest:
            prompts = self.input_processor.check_prompts(request, cancelled)
            return self.input_processor.process(request, prompts, on_output, cancelled)

        return await self._run_cancellable(request, process)

    async def _run_cancellable(
        self, request: GenerationRequest, work: Callable[[threading.Event], Result]
    ) -> Result:
        """Run `work` on a worker thread. Its event is set if the client leaves meanwhile."""
        size, cancelled = request.size, threading.Event()
        queue = _queue_for(size, has_grammar=request.has_format or request.requires_tool_call)
        try:
            with self.admission.holding(size if queue == "large" else 0):
                return await self.workers.run(partial(work, cancelled), queue)
        finally:
            cancelled.set()

    async def _delta(
        self, answer: OutputProcessor, output: EngineOutput | MoerayError
    ) -> Generation:
        if isinstance(output, MoerayError):
            raise output
        if answer.owes_prompt_logprobs:
            delta = await self.workers.run(partial(answer.process, output), "large")
        else:
            delta = answer.process(output)
        if answer.is_finished:
            self.engine.abort(answer.sequence)
        return delta


def _queue_for(size: int, has_grammar: bool = False) -> Queue:
    if size > LARGE_SIZE:
        return "large"
    return "grammar" if has_grammar else "small"
