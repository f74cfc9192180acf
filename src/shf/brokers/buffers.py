"""The two queues between a consumer and its broker: prefetched messages, and batched writes such as acks."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable
from time import monotonic

from shf.core.concurrency import wait_for_event

FETCH_TIMEOUT = 15.0
# A consumer prefetches what shf can send in `PREFETCH_WINDOW` seconds, up to `MAX_PREFETCH_BYTES`.
PREFETCH_WINDOW = 0.1
MAX_PREFETCH_BYTES = 8 * 2**20
# A round trip for each ack would cost nearly as much as the request that it follows.
ACK_LINGER = 0.001
MIN_LINGER_BATCH_SIZE = 3


class PrefetchQueue[T]:
    """Messages that have arrived from the broker and that the worker has not fetched yet."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._item_added = asyncio.Event()
        self.demand = 0
        """The `count` of the `take` call that is waiting, or 0."""

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T) -> None:
        if not self._items:
            self._item_added.set()
        self._items.append(item)

    async def take(self, count: int, on_empty: Callable[[], None]) -> list[T]:
        """Return up to `count` items. If there are none, call `on_empty` and wait up to `FETCH_TIMEOUT`."""
        items = self._items
        if not items:
            self._item_added.clear()
            self.demand = count
            try:
                on_empty()
                await wait_for_event(FETCH_TIMEOUT, self._item_added)
            finally:
                self.demand = 0
        if len(items) <= count:
            return self.drain()
        return [items.popleft() for _ in range(count)]

    def drain(self) -> list[T]:
        items = list(self._items)
        self._items.clear()
        return items


class BatchWriter[T]:
    """Sends one batch at a time, and keeps each batch until the broker has confirmed it.

    A single item that closely follows a batch waits up to `linger` seconds for more items, or until `flush`.
    """

    def __init__(self, linger: float = 0) -> None:
        self._linger = linger
        self._flush_requested = asyncio.Event()
        self._items: list[T] = []
        self._has_items = asyncio.Event()
        self._batch_removed = asyncio.Event()
        self._removed_count = 0

    def put(self, item: T) -> None:
        if not self._items:
            self._has_items.set()
        self._items.append(item)

    async def run(self, send: Callable[[list[T]], Awaitable[None]]) -> None:
        """Send batches until `send` raises. The next call sends the failed batch again."""
        linger_until = -math.inf
        while True:
            await self._has_items.wait()
            if should_linger := len(self._items) == 1 and monotonic() < linger_until:
                await wait_for_event(self._linger, self._flush_requested)
            self._flush_requested.clear()
            batch = self._items.copy()
            await send(batch)
            # If lingering collected too few items, it only added latency: send the next item immediately.
            if should_linger and len(batch) < MIN_LINGER_BATCH_SIZE:
                linger_until = -math.inf
            else:
                linger_until = monotonic() + self._linger / 4
            self._remove(len(batch))

    async def flush(self) -> None:
        """Wait until every item that was put before this call is confirmed."""
        target_count = self._removed_count + len(self._items)
        if self._items:
            self._flush_requested.set()
        while self._removed_count < target_count:
            self._batch_removed.clear()
            await self._batch_removed.wait()

    def discard(self) -> None:
        """Drop all unconfirmed items. Call it only while `run` is not running."""
        self._remove(len(self._items))

    def _remove(self, count: int) -> None:
        del self._items[:count]
        self._removed_count += count
        self._batch_removed.set()
        if not self._items:
            self._has_items.clear()
