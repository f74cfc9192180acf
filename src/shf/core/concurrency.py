"""Structured concurrency helpers. Outside a TaskGroup, only this module creates tasks."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol, Self, cast


async def gather_or_cancel[T](coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run `coroutines` concurrently. The first exception cancels the others, and is raised ungrouped."""
    coroutines = list(coroutines)
    if len(coroutines) == 1:  # Creating a task can cost more than the coroutine itself.
        return [await coroutines[0]]
    return await _run_concurrently(coroutines, asyncio.FIRST_EXCEPTION)


async def race(coroutines: Iterable[Coroutine[Any, Any, object]]) -> None:
    """Run `coroutines` concurrently until one ends, cancel the others, and raise its exception, if any."""
    await _run_concurrently(coroutines, asyncio.FIRST_COMPLETED)


async def _run_concurrently[T](coroutines: Iterable[Coroutine[Any, Any, T]], return_when: str) -> list[T]:
    # Not a TaskGroup: that raises an ExceptionGroup, and only an exception ends it early.
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    if not tasks:
        return []
    try:
        done, _ = await asyncio.wait(tasks, return_when=return_when)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks if task in done]


async def wait_for_event(timeout: float, event: asyncio.Event) -> bool:
    """Return whether `event` is set within `timeout` seconds."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
    return event.is_set()


class AsyncResource(Protocol):
    """An object that owns connections or tasks until `aclose`, which leaving `async with` calls."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    @abstractmethod
    async def aclose(self) -> None:
        """Release everything that it owns, and wait until its tasks have ended. Idempotent."""


async def close_all(resources: Iterable[AsyncResource]) -> None:
    """Close `resources` concurrently. If any fails, the others still close, and then its error is raised."""
    for result in await asyncio.gather(
        *(resource.aclose() for resource in resources), return_exceptions=True
    ):
        if isinstance(result, BaseException):
            raise result


class TaskSet:
    """Owns short-lived tasks. Unlike in a TaskGroup, an exception goes to `on_error` and cancels nothing."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def spawn[T](self, coroutine: Coroutine[Any, Any, T], name: str | None = None) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine, name=name)
        self._tasks.add(task)
        task.add_done_callback(self._remove)
        return task

    async def wait(self) -> None:
        """Wait until no task is left, including those that are spawned meanwhile."""
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.wait()

    def _remove(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            self._on_error(error)


@contextmanager
def preserve_cancellation() -> Iterator[None]:
    """Raise CancelledError if the task is cancelled inside the block, even if a library swallows it.

    The task would otherwise continue, and a shutdown that waits for it would never end.
    """
    task = cast(asyncio.Task[Any], asyncio.current_task())
    cancel_count = task.cancelling()
    try:
        yield
    finally:
        if task.cancelling() > cancel_count:
            raise asyncio.CancelledError
