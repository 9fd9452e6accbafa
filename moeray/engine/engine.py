"""Runs the step loop on a thread of its own."""

import time

from moeray.engine.core import EngineCore
from moeray.engine.device_thread import DeviceThread
from moeray.engine.sequence import Sequence

_MASK_POLL_SECONDS = 0.001


class Engine(DeviceThread):
    """The thread that steps an `EngineCore` for as long as that has sequences.

    Its methods may be called from any thread, and only `stop` waits for a step.
    """

    def __init__(self, core: EngineCore) -> None:
        self.core = core
        super().__init__()

    def add(self, *sequences: Sequence) -> None:
        self.core.add(*sequences)
        self._wake()

    def abort(self, *sequences: Sequence) -> None:
        self.core.abort(*sequences)

    def _work(self) -> bool:
        if len(self.core.scheduler) == 0:
            return False
        if not self.core.step():
            time.sleep(_MASK_POLL_SECONDS)
        self._stop_if_fatal(self.core.failure)
        return True

    def _on_idle(self) -> None:
        self.core.release_free_pages()
