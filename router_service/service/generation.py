"""What the server does for a request, whichever protocol brought it."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar

from numpy.typing import NDArray

from expert_actors.background import low_priority_threads
from moeray.engine.engine import Engine
from moeray.engine.sequence import EngineOutput
from moeray.errors import InvalidRequest, MoerayError, Refused, Timeout, Unavailable
from moeray.model.spec import MoESpec
from moeray.results import Generation, LayerOutput
from moeray.text.input_processor import InputProcessor
from moeray.text.output_processor import OutputProcessor
from moeray.text.prompts import check_ids, read_prompt
from moeray.text.request import LARGE_SIZE, MAX_LOGPROBS, MAX_VALUES, GenerationRequest
from router_service.metrics.requests import RequestMetrics
from router_service.service.admission import Admission
from router_service.service.layer_batcher import Mixing
from router_service.service.layers import check_layer_request
from router_service.service.request_log import RequestRecord
from router_service.service.whole_answers import WholeAnswers

Result = TypeVar("Result")
Lane = Literal["small", "large", "grammar"]

UNREAD_SECONDS = 60.0
# A grammar's thread mostly waits for its process, and must not wait for another's too.
_THREADS: dict[Lane, int] = {"small": 2, "large": 2, "grammar": 1024}
_QUICK_VALUES = 1 << 18  # fewer are checked sooner than a thread could be woken for them


@dataclass
class Service:
    """Lives on the event loop. Anything slow goes to the engine's thread or a worker's."""

    spec: MoESpec
    text: InputProcessor | None  # a saved layer has none
    engine: Engine
    admission: Admission
    metrics: RequestMetrics
    mixing: Mixing
    # Large prompts and grammars queue apart from the rest. All have a lower priority than streams.
    _workers: dict[Lane, ThreadPoolExecutor] = field(
        default_factory=lambda: {
            lane: low_priority_threads(count) for lane, count in _THREADS.items()
        }
    )

    @property
    def input_processor(self) -> InputProcessor:
        if self.text is None and self.admission.problem:  # the router could not load its model
            raise Unavailable(self.admission.problem)
        if self.text is None:
            raise Refused("This server has a single layer. It answers only Forward and RunExperts.")
        return self.text

    async def generate(
        self, request: GenerationRequest, record: RequestRecord | None = None
    ) -> AsyncGenerator[Generation]:
        """One piece for each token of each answer. Closing the generator cancels the request."""
        record, most_unread = (
            record or RequestRecord(),
            MAX_LOGPROBS // (1 + (request.logprobs or 0)),
        )
        loop, arrived = asyncio.get_running_loop(), time.perf_counter()
        updates: asyncio.Queue[tuple[int, EngineOutput | MoerayError]] = asyncio.Queue()

        def report(index: int, update: EngineOutput | MoerayError) -> None:
            with suppress(RuntimeError):  # a cancelled request's last step can outlast the loop
                loop.call_soon_threadsafe(updates.put_nowait, (index, update))

        with ExitStack() as held:
            held.enter_context(self.admission.admit(len(request.prompts) * request.n))
            prepared = await self._prepare(
                request, partial(self.input_processor.prepare, request, report)
            )
            answers = prepared.answers
            if prepared.matcher:
                held.callback(prepared.matcher.close)
            held.callback(self.engine.cancel, *(answer.sequence for answer in answers))
            self.engine.submit(*(answer.sequence for answer in answers))
            left = len(answers)
            while True:
                index, update = await updates.get()
                if answers[index].finished:  # the engine ran ahead of a stop string
                    continue
                is_first = answers[index].heard_at is None
                piece = await self._to_piece(answers[index], update, arrived)
                record.add_delta(piece, counts_prompt=is_first and index % request.n == 0)
                if not (left := left - answers[index].finished):
                    break
                giving_up = loop.call_later(UNREAD_SECONDS, held.close)
                try:
                    yield piece
                finally:
                    giving_up.cancel()
                if loop.time() >= giving_up.when() - 0.01:
                    raise Timeout(f"The client did not read for {UNREAD_SECONDS:g} s.")
                if updates.qsize() > most_unread:
                    raise Timeout(f"The client has left over {most_unread:,} tokens unread.")
        yield piece

    async def complete(self, request: GenerationRequest, record: RequestRecord) -> WholeAnswers:
        """The same answers, when all have ended."""
        input_processor = self.input_processor
        answers = WholeAnswers(
            request, input_processor.max_model_len, input_processor.tokenizer.token_text
        )
        async with aclosing(self.generate(request, record)) as pieces:
            async for piece in pieces:
                answers.add(piece)
        return answers

    async def tokenize(self, request: GenerationRequest, add_special: bool = True) -> list[int]:
        """The tokens that `generate` would start from."""
        with self.admission.admit():
            read = partial(
                read_prompt, self.input_processor.tokenizer, request, request, MAX_VALUES
            )
            tokens = (await self._prepare(request, partial(read, add_special=add_special))).tokens
        if len(tokens) > MAX_VALUES:
            raise InvalidRequest(f"The text has more than {MAX_VALUES:,} tokens.")
        return tokens

    async def detokenize(self, tokens: list[int]) -> str:
        decode = partial(self.input_processor.tokenizer.decode, tokens, special=True)
        check_ids(tokens, self.input_processor.vocab_size)
        with self.admission.admit():
            return await self._aside(decode, "large" if len(tokens) > LARGE_SIZE else "small")

    async def mix(self, layer: int, hidden: NDArray[Any], *routing: NDArray[Any]) -> LayerOutput:
        """Send `hidden` through one layer's gate and experts, or through the experts given."""
        with self.admission.admit(), self.admission.holding(hidden.nbytes):
            check = partial(check_layer_request, self.spec, layer, hidden, *routing)
            await self._aside(check) if hidden.size > _QUICK_VALUES else check()
            return await self.mixing.mix(layer, hidden, *routing)

    async def read_again(self, request: GenerationRequest, read: Callable[[], Result]) -> Result:
        """Run `read`, which goes over the prompts of a request that has been let in."""
        return await self._aside(read, "large" if request.size > LARGE_SIZE else "small")

    async def _aside(self, work: Callable[[], Result], lane: Lane = "small") -> Result:
        return await asyncio.wrap_future(self._workers[lane].submit(work))

    async def _prepare(
        self, request: GenerationRequest, work: Callable[[threading.Event], Result]
    ) -> Result:
        """Run `work` in the request's lane. Its event is set if the client leaves meanwhile."""
        size, cancelled = request.size, threading.Event()
        lane: Lane = "grammar" if request.has_format or request.requires_tool_call else "small"
        try:
            if size <= LARGE_SIZE:
                return await self._aside(partial(work, cancelled), lane)
            with self.admission.holding(size):
                return await self._aside(partial(work, cancelled), "large")
        finally:
            cancelled.set()

    async def _to_piece(
        self, answer: OutputProcessor, update: EngineOutput | MoerayError, arrived: float
    ) -> Generation:
        if isinstance(update, MoerayError):
            raise update
        piece, first = answer.piece(update), answer.heard_at is None
        if answer.finished:
            self.engine.cancel(answer.sequence)
        if first and answer.sequence.prompt_logprobs is not None:
            piece.prompt_logprobs.extend(
                await self._aside(partial(answer.prompt_logprobs, update), "large")
            )
        now = time.perf_counter()
        self.metrics.record_piece(piece, first, now - (answer.heard_at or arrived), now - arrived)
        answer.heard_at = now
        return piece
