"""The step loop: schedule, execute, update."""

import threading

from moeray.engine.chunk import ChunkOutput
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
        self._lock = threading.Lock()  # guards the scheduler

    def add(self, *sequences: Sequence) -> None:
        with self._lock:
            for sequence in sequences:
                self.scheduler.add(sequence)

    def abort(self, *sequences: Sequence) -> None:
        """Free their pages now. A step in flight may use them, but only the next hands them out."""
        with self._lock:
            for sequence in sequences:
                self.scheduler.remove(sequence)

    def step(self) -> int:
        """Run one step, and return its number of rows. If it fails, so do all its sequences."""
        with self._lock:
            chunks = self.scheduler.schedule()

        try:
            chunk_outputs = self.runner.execute(chunks)
            self.failure = None
        except Exception as error:
            self.failure = error
            shown = presentable(error).with_traceback(None)  # its frames hold the model
            chunk_outputs = [ChunkOutput(error=shown) for _ in chunks]

        with self._lock:
            outputs = self.scheduler.update(chunks, chunk_outputs)

        for sequence, output in outputs:
            sequence.on_output(output)
        return sum(chunk.num_rows for chunk in chunks)

    def release_free_pages(self) -> None:
        """Give the system the memory of the KV pages that hold nothing. Call it between steps."""
        with self._lock:
            free_pages = self.scheduler.pages.free_runs()
        self.runner.decoder.release(free_pages)
