"""An event loop whose clock jumps to the next timer instead of waiting for it."""

import asyncio
import selectors


class _JumpingSelector(selectors.SelectSelector):
    """Lets the time pass that the loop would have slept."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is left to wake one"
        self.now += timeout
        return []


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """Runs tasks and timers in virtual time. It serves no sockets and no other threads."""

    def __init__(self):
        self._virtual = _JumpingSelector()
        super().__init__(self._virtual)

    def time(self):
        return self._virtual.now


def run_in_virtual_time(coroutine):
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(coroutine)
