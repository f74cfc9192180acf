"""The request queue's client for code without an event loop."""

import asyncio
import functools
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Self

from shf.request_queue.client import AsyncRequestQueue, ConfigArgument


def _make_blocking[**P, T](
    method: Callable[Concatenate[AsyncRequestQueue, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[RequestQueue, P], T]:
    @functools.wraps(method)
    def call_method(self: RequestQueue, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        if not self._finalizer.alive:
            raise RuntimeError("the RequestQueue is closed")
        future = asyncio.run_coroutine_threadsafe(method(self._client, *arguments, **keywords), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After a KeyboardInterrupt.

    return call_method


class RequestQueue:
    """`AsyncRequestQueue` with blocking methods. Threads can share one, but forked processes cannot.

    Its event loop runs in a thread of its own, which keeps the connection alive between calls.
    """

    def __init__(self, config: ConfigArgument, subscription_name: str) -> None:
        self._client = AsyncRequestQueue(config, subscription_name)
        self._loop = asyncio.new_event_loop()
        closing = asyncio.Event()
        self._thread = threading.Thread(
            target=_run_until_closed, args=(self._loop, self._client, closing), name="shf", daemon=True
        )
        self._thread.start()
        self._finalizer = weakref.finalize(self, self._loop.call_soon_threadsafe, closing.set)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._finalizer()
        self._thread.join()

    add = _make_blocking(AsyncRequestQueue.add)
    list_requests = _make_blocking(AsyncRequestQueue.list_requests)
    delete = _make_blocking(AsyncRequestQueue.delete)
    clear = _make_blocking(AsyncRequestQueue.clear)
    get_response = _make_blocking(AsyncRequestQueue.get_response)
    list_dead_letters = _make_blocking(AsyncRequestQueue.list_dead_letters)
    replay_dead_letters = _make_blocking(AsyncRequestQueue.replay_dead_letters)
    delete_dead_letters = _make_blocking(AsyncRequestQueue.delete_dead_letters)
    clear_dead_letters = _make_blocking(AsyncRequestQueue.clear_dead_letters)


def _run_until_closed(
    loop: asyncio.AbstractEventLoop, client: AsyncRequestQueue, closing: asyncio.Event
) -> None:
    async def wait_for_close() -> None:
        async with client:
            await closing.wait()

    asyncio.run(wait_for_close(), loop_factory=lambda: loop)
