"""Adaptive prefetch: fetch only what can be sent soon."""

import math
from collections.abc import Sequence

from shf.brokers.buffers import MAX_PREFETCH_BYTES, PREFETCH_WINDOW
from shf.core.models import Message

MAX_PREFETCH_COUNT = 1536
MAX_PREFETCH_BATCHED_COUNT = 8192
UNDERRUN_FACTOR = 2
UNDERRUN_DURATION = 1.0


class PrefetchController:
    """Fills the free slots, plus as many requests as were sent in the last `PREFETCH_WINDOW` seconds.

    So a fast endpoint never waits for the broker, and a slow one holds no message that another process
    could send. All counts are of requests, each of up to `messages_per_request` messages.

    An underrun, in which the buffer empties during a fetch, shows a distant broker. It raises the count for
    `UNDERRUN_DURATION` seconds: the rate that it has limited would otherwise confirm the count.
    """

    def __init__(self, now: float, messages_per_request: int = 1) -> None:
        self._messages_per_request = messages_per_request
        self._max_count = math.ceil(MAX_PREFETCH_BATCHED_COUNT / messages_per_request)
        self._max_count_by_size = self._max_count
        self._measured_at = now
        self._measured_request_count = 0
        self._prefetch_count = 0
        self._had_buffered_messages = False
        self._underrun_ends_at = -math.inf
        self.low_watermark = 0
        """`get_fetch_count` returns 0 while `buffered_count` is above this."""

    def record_fetch(self, now: float, messages: Sequence[Message], *, buffered_count: int) -> None:
        """`buffered_count` does not include `messages`."""
        request_bytes = sum([len(message.payload) for message in messages]) * self._messages_per_request
        self._max_count_by_size = min(
            self._max_count, MAX_PREFETCH_BYTES * len(messages) // (request_bytes + 1)
        )
        if self._had_buffered_messages and not buffered_count:
            self._underrun_ends_at = now + UNDERRUN_DURATION

    def get_fetch_count(
        self, now: float, *, request_count: int, buffered_count: int, free_slot_count: int, interval: float
    ) -> int:
        """`request_count` is the total sent so far, and `interval` is the rate limit's, or 0."""
        if (elapsed := now - self._measured_at) >= PREFETCH_WINDOW:
            rate = (request_count - self._measured_request_count) / elapsed
            self._prefetch_count = min(int(rate * PREFETCH_WINDOW), MAX_PREFETCH_COUNT)
            if now < self._underrun_ends_at:
                self._prefetch_count *= UNDERRUN_FACTOR
            self._measured_at, self._measured_request_count = now, request_count
        target = free_slot_count + min(self._prefetch_count, self._max_count_by_size)
        if interval:
            target = min(target, math.ceil(PREFETCH_WINDOW / interval))
        self.low_watermark = target // 2
        self._had_buffered_messages = buffered_count > 0
        return target - buffered_count if buffered_count <= self.low_watermark else 0
