"""The one thread that may use a back end."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import torch

from moeray.errors import presentable
from moeray.kernels.devices import keep_subnormals
from moeray.machine import never_preempt

Result = TypeVar("Result")

IDLE_SECONDS = 5.0


class DeviceThread:
    """A thread that runs calls in order. A subclass can give it work to do between them."""

    def __init__(self) -> None:
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        # Unlike an Event, this is safe in a finalizer, which may run on the thread itself.
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def call(self, function: Callable[[], Result]) -> Future[Result]:
        """Run `function` on the thread. It should take no longer than a step does."""
        future: Future[Result] = Future()
        self._calls.append((function, future))
        self._wake()
        return future

    def stop(self) -> None:
        """End the thread, once the work in hand is done."""
        self._stopping = True
        self._wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _work(self) -> bool:
        """Do one round of the subclass's work. Returns False if there is none."""
        return False

    def _on_idle(self) -> None:
        """Called once whenever there has been nothing to do for `IDLE_SECONDS`."""

    def _stop_if_fatal(self, error: Exception | None) -> None:
        """CUDA does not recover from an error, so the thread ends. Serve replaces such a router."""
        if isinstance(error, torch.AcceleratorError):
            self._stopping = True

    def _run(self) -> None:
        never_preempt()  # or the first actor's reply would hold up another that shares its core
        keep_subnormals()
        while not self._stopping:
            has_worked = self._work()
            if self._calls:
                self._make_call(*self._calls.popleft())
            elif not has_worked:
                self._sleep()

    def _sleep(self) -> None:
        try:
            self._wake_ups.get(timeout=IDLE_SECONDS)
        except Empty:
            self._on_idle()
            self._wake_ups.get()

    def _wake(self) -> None:
        if self._wake_ups.empty():
            self._wake_ups.put(None)

    def _make_call(self, function: Callable[[], Result], future: Future[Result]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except Exception as error:
                self._stop_if_fatal(error)
                future.set_exception(presentable(error))
