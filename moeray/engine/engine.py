"""The thread that owns the decoder: schedule, run, report, and again."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from moeray.engine.scheduler import Chunk, Scheduler
from moeray.engine.sequence import Sequence
from moeray.engine.step import Outcomes, resume, run_step
from moeray.errors import MoerayError, presentable
from moeray.machine import never_preempt
from moeray.model.decoder import Decoder

Result = TypeVar("Result")

IDLE_SECONDS = 5.0  # after which the KV cache gives back the memory that a burst took
_MASK_POLL_SECONDS = 0.001


class Engine:
    """Its methods may be called from any thread, and none waits for a step."""

    def __init__(self, decoder: Decoder | None, scheduler: Scheduler) -> None:
        """Without a decoder, as for a saved layer, it only takes calls."""
        self.scheduler = scheduler
        self.decoder = decoder
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._changed = threading.Condition()  # guards the scheduler; not held during a step
        self._held: set[Sequence] = set()  # those that sit out the steps until their masks come
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def submit(self, *sequences: Sequence) -> None:
        with self._changed:
            for sequence in sequences:
                self.scheduler.add(sequence)
            self._changed.notify()

    def cancel(self, *sequences: Sequence) -> None:
        """Free their pages now. A step in flight may use them, but only the next hands them out."""
        with self._changed:
            for sequence in sequences:
                self.scheduler.remove(sequence)

    def call(self, function: Callable[[], Result]) -> Future[Result]:
        """Run `function` between two steps. It should take no longer than a step does."""
        future: Future[Result] = Future()
        with self._changed:
            self._calls.append((function, future))
            self._changed.notify()
        return future

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        never_preempt()  # or the first actor's reply would hold up another that shares its core
        while True:
            with self._changed:
                if not self._changed.wait_for(self._has_work, IDLE_SECONDS):
                    if self.decoder:
                        self.decoder.release(self.scheduler.pages.blank_runs())
                    self._changed.wait_for(self._has_work)
                if self._stopping:
                    return
                chunks = self.scheduler.schedule()
                if self._held and not (chunks or self._calls):
                    self._changed.wait(_MASK_POLL_SECONDS)
            if chunks and self.decoder:
                self._step(self.decoder, chunks)
            if self._held:
                self._resume_held()
            if self._calls:
                self._make_call(*self._calls.popleft())

    def _has_work(self) -> bool:
        return bool(self._stopping or self._calls or len(self.scheduler))

    def _step(self, decoder: Decoder, chunks: list[Chunk]) -> None:
        outcomes: Outcomes
        try:
            outcomes = run_step(decoder, chunks)
        except Exception as error:
            shown = self._failed(error)
            outcomes = {chunk.sequence: [shown] for chunk in chunks}
        with self._changed:
            for chunk in chunks:
                if any(isinstance(each, MoerayError) for each in outcomes.get(chunk.sequence, ())):
                    self.scheduler.remove(chunk.sequence)
                else:
                    self.scheduler.complete(chunk)
        self._held.update(c.sequence for c in chunks if c.sequence.held_logits is not None)
        _report(outcomes)

    def _resume_held(self) -> None:
        outcomes = resume(self._held)
        with self._changed:
            for sequence, (outcome,) in outcomes.items():
                if isinstance(outcome, MoerayError) or outcome.finish_reason:
                    self.scheduler.remove(sequence)
            self._held = {each for each in self._held - outcomes.keys() if each in self.scheduler}
        _report(outcomes)

    def _make_call(self, function: Callable[[], Result], future: Future[Result]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(self._failed(error))

    def _failed(self, error: Exception) -> MoerayError:
        """CUDA does not recover, so the thread ends, and Serve then replaces this router."""
        self._stopping |= isinstance(error, torch.AcceleratorError)
        return presentable(error)


def _report(outcomes: Outcomes) -> None:
    for sequence, own in outcomes.items():
        for outcome in own:
            sequence.report(outcome)
