"""Stores dead letters, and retries while the store refuses them."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from shf.brokers.errors import BrokerError
from shf.core.backoff import exponential_delays
from shf.core.concurrency import wait_for_event
from shf.core.models import DeadLetter
from shf.delivery.events import DeliveryLogger

INITIAL_RETRY_DELAY = 0.5
MAX_RETRY_DELAY = 15.0


class DeadLetterWriter:
    """A refused dead letter waits here without a slot, so that its request is not repeated.

    At most `max_count` are being written, and at most `max_count` more wait.
    """

    def __init__(
        self, store: Callable[[DeadLetter], Awaitable[None]], max_count: int, logger: DeliveryLogger
    ) -> None:
        self._store = store
        self._max_count = max_count
        self._logger = logger
        self._writing_count = 0
        self._write_finished = asyncio.Event()
        self._stopping = asyncio.Event()
        self.pending_count = 0
        """How many refused dead letters wait."""
        self.last_error = ""

    def write(self, dead_letter: DeadLetter) -> Coroutine[Any, Any, bool]:
        """The result is False if it was refused and cannot wait: too many do, or `stop` was called."""
        # Counted before the coroutine starts, for the caller's next `wait_for_capacity`.
        self._writing_count += 1
        return self._write_or_wait(dead_letter)

    async def wait_for_capacity(self) -> None:
        """Wait until fewer than `max_count` writes are in progress, as backpressure on the requests."""
        while self._writing_count >= self._max_count:
            self._write_finished.clear()
            await self._write_finished.wait()

    def stop(self) -> None:
        self._stopping.set()

    @property
    def is_stopping(self) -> bool:
        return self._stopping.is_set()

    async def _write_or_wait(self, dead_letter: DeadLetter) -> bool:
        try:
            if await self._try_write(dead_letter):
                return True
        finally:
            self._writing_count -= 1
            self._write_finished.set()
        return self.pending_count < self._max_count and await self._retry_write(dead_letter)

    async def _retry_write(self, dead_letter: DeadLetter) -> bool:
        delays = exponential_delays(INITIAL_RETRY_DELAY, MAX_RETRY_DELAY)
        self.pending_count += 1
        try:
            while not await wait_for_event(next(delays), self._stopping):
                if await self._try_write(dead_letter):
                    return True
            return False
        finally:
            self.pending_count -= 1

    async def _try_write(self, dead_letter: DeadLetter) -> bool:
        try:
            await self._store(dead_letter)
        except BrokerError as error:
            self.last_error = str(error)
            self._logger.log_dead_letter_refused(dead_letter, error)
            return False
        self._logger.log_dead_letter(dead_letter)
        return True
