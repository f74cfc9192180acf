"""Request timeouts with one timer for a pool, as a timer per request costs a fifth of the throughput."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic

from shf.core.models import ErrorKind
from shf.http.transport.base import TransportError

MAX_TIMER_LATENESS = 0.05
READ_GRACE_PERIOD = 0.005
TIMER_RESOLUTION = 0.001


class TimeoutQueue:
    """All entries have the same `timeout`, so insertion order is deadline order."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._deadlines: dict[Callable[[], None], float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self.remove = self._deadlines.pop
        """Call it as `remove(on_timeout, None)`."""

    def add(self, on_timeout: Callable[[], None]) -> None:
        self._deadlines[on_timeout] = deadline = monotonic() + self.timeout
        if self._timer is None and deadline < math.inf:
            self._set_timer(deadline)

    def create_error(self) -> TransportError:
        return TransportError(ErrorKind.TIMEOUT, f"no response in {self.timeout:g}s")

    def _set_timer(self, due_at: float, *, is_postponed: bool = False) -> None:
        delay = max(due_at - monotonic(), TIMER_RESOLUTION)
        self._timer = asyncio.get_running_loop().call_later(delay, self._expire, due_at, is_postponed)

    def _expire(self, due_at: float, is_postponed: bool) -> None:
        now = monotonic()
        if now - due_at > MAX_TIMER_LATENESS and not is_postponed:
            # The process was suspended or busy. Timers run before I/O, so responses may be waiting unread.
            self._set_timer(now + READ_GRACE_PERIOD, is_postponed=True)
            return
        self._timer = None
        for on_timeout, deadline in list(self._deadlines.items()):
            if deadline > now:
                self._set_timer(deadline)
                return
            del self._deadlines[on_timeout]
            on_timeout()
