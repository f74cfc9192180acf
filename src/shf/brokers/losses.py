"""Counts and logs the messages that a broker removed before they were delivered."""

import asyncio
import math
from time import monotonic

from structlog.typing import FilteringBoundLogger

LOG_INTERVAL = 10.0


class LossCounter:
    """Logs the first loss immediately, and then one line per `LOG_INTERVAL` seconds."""

    def __init__(self, log: FilteringBoundLogger, effect: str) -> None:
        self.count = 0
        self._log = log
        self._effect = effect
        self._logged_count = 0
        self._logged_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None

    def add(self, count: int) -> None:
        if count <= 0:
            return
        self.count += count
        delay = self._logged_at + LOG_INTERVAL - monotonic()
        if delay <= 0:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(delay, self.flush)

    def flush(self) -> None:
        """Log the losses that are not logged yet, and cancel the timer."""
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self.count > self._logged_count:
            self._log.error("entries lost", count=self.count - self._logged_count, effect=self._effect)
            self._logged_count, self._logged_at = self.count, monotonic()
