"""httpunk's asyncio backend with cheaper primitives.

httpunk creates three events and a queue for each request. asyncio's allocate seven deques between them.
"""

import asyncio
from collections.abc import Awaitable
from typing import Any

from httpunk._backend.asyncio import AsyncioBackend


class _Event:
    """An `asyncio.Event` that allocates nothing until a task waits for it."""

    _is_set = False
    _waiters: tuple[asyncio.Future[None], ...] = ()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
        self._waiters = ()

    def clear(self) -> None:
        self._is_set = False

    def wait(self) -> Awaitable[None]:
        waiter: asyncio.Future[None] = asyncio.Future()
        if self._is_set:
            waiter.set_result(None)
        else:
            self._waiters += (waiter,)
        return waiter


class _Queue:
    """Unbounded, with one receiver."""

    _waiter: asyncio.Future[None] | None = None

    def __init__(self) -> None:
        self.items: list[Any] = []

    def send(self, item: Any) -> None:
        self.items.append(item)
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def receive(self) -> Any:
        if not self.items:
            self._waiter = asyncio.Future()
            await self._waiter
        return self.items.pop(0)


class Http2Backend(AsyncioBackend):
    event = _Event  # type: ignore[assignment]

    def queue(self) -> tuple[_Queue, _Queue]:
        """Return the sender and the receiver."""
        queue = _Queue()
        return queue, queue
