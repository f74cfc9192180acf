"""An event loop whose clock jumps to the next timer, so that hours of backoff take milliseconds."""

import asyncio
import selectors

from shf.core.clock import Clock

UNIX_EPOCH_OFFSET = 1_000_000.0


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._virtual_selector = _AdvancingSelector()
        super().__init__(self._virtual_selector)
        self.clock = Clock(self.time, lambda: UNIX_EPOCH_OFFSET + self.time())

    def time(self):
        return self._virtual_selector.now


class _AdvancingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: every task waits, and no timer is set"
        self.now += timeout
        return []


def run_in_virtual_time(coroutine):
    return asyncio.run(coroutine, loop_factory=VirtualTimeLoop)
