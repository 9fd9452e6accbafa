"""The step loop: schedule, execute, update."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from moeray.engine.chunk import Chunk, ChunkOutput
from moeray.engine.runner import ModelRunner
from moeray.engine.scheduler import Scheduler
from moeray.engine.sequence import Sequence
from moeray.errors import presentable


class EngineCore:
    """A scheduler and a model runner.

    One thread calls `step`. Any thread may add or abort sequences, and does not wait for a step.
    """

    def __init__(self, scheduler: Scheduler, runner: ModelRunner) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.failure: Exception | None = None  # why the last step failed, if it did
        self._lock = threading.RLock()  # guards the scheduler
        self._is_scheduler_busy = False
        self._aborted: list[Sequence] = []

    def add(self, *sequences: Sequence) -> None:
        with self._using_scheduler():
            for sequence in sequences:
                self.scheduler.add(sequence)

    def abort(self, *sequences: Sequence) -> None:
        """Free their pages now. A step in flight may use them, but only the next hands them out.

        The garbage collector may call this, by closing a stream, on a thread that is in the middle
        of the scheduler. The sequences are then removed as that thread comes out.
        """
        with self._lock:
            self._aborted += sequences
            if not self._is_scheduler_busy:
                self._remove_aborted()

    def step(self) -> bool:
        """Run one step. Returns False if it did nothing, because all sequences wait for masks."""
        with self._using_scheduler():
            chunks = self.scheduler.schedule()

        chunk_outputs = self._execute(chunks)

        with self._using_scheduler():
            outputs = self.scheduler.update(chunks, chunk_outputs)

        for sequence, output in outputs:
            sequence.on_output(output)
        return bool(outputs) or any(chunk.num_rows for chunk in chunks)

    def release_free_pages(self) -> None:
        """Give the system the memory of the KV pages that hold nothing. Call it between steps."""
        with self._using_scheduler():
            free_pages = self.scheduler.pages.free_runs()
        self.runner.decoder.release(free_pages)

    def _execute(self, chunks: list[Chunk]) -> list[ChunkOutput]:
        """If the model fails, so does every sequence that had rows in it."""
        self.failure = None
        try:
            return self.runner.execute(chunks)
        except Exception as error:
            self.failure = error
            shown = presentable(error).with_traceback(None)  # its frames hold the model
        failed = [chunk for chunk in chunks if chunk.num_rows] or chunks
        outputs = {c.sequence: ChunkOutput(held_logits=c.sequence.held_logits) for c in chunks}
        outputs |= {chunk.sequence: ChunkOutput(error=shown) for chunk in failed}
        return list(outputs.values())

    @contextmanager
    def _using_scheduler(self) -> Iterator[None]:
        with self._lock:
            self._is_scheduler_busy = True
            try:
                yield
            finally:
                self._remove_aborted()

    def _remove_aborted(self) -> None:
        self._is_scheduler_busy = True
        try:
            while self._aborted:
                self.scheduler.remove(self._aborted.pop())
        finally:
            self._is_scheduler_busy = False
