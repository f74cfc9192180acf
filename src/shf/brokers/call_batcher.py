"""Combines concurrent broker calls, as a round trip for each costs more than the request that it serves."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from shf.brokers.errors import BrokerError


class CallBatcher[T, R]:
    """The calls of one event loop iteration share an `execute`, which starts after all of them have begun.

    `execute` returns a result or an error for each item, or raises a BrokerError for all. The first caller
    runs it, so that no task outlives the callers.
    """

    def __init__(self, execute: Callable[[list[T]], Awaitable[Sequence[R | BrokerError]]]) -> None:
        self._execute = execute
        self._open_batch: dict[asyncio.Future[R | BrokerError], T] = {}

    async def call(self, item: T) -> R:
        future: asyncio.Future[R | BrokerError] = asyncio.get_running_loop().create_future()
        self._open_batch[future] = item
        if len(self._open_batch) == 1:
            await self._run_batch()
        if isinstance(outcome := await future, BrokerError):
            raise outcome.with_traceback(None)
        return outcome

    async def _run_batch(self) -> None:
        batch = self._open_batch
        outcomes: Sequence[R | BrokerError] = ()
        try:
            await asyncio.sleep(0)
            self._open_batch = {}
            outcomes = await self._execute(list(batch.values()))
        except BrokerError as error:
            outcomes = [error] * len(batch)
        finally:
            if self._open_batch is batch:
                self._open_batch = {}
            outcomes = outcomes or [BrokerError("a concurrent call was interrupted")] * len(batch)
            for future, outcome in zip(batch, outcomes, strict=True):
                if not future.cancelled():
                    future.set_result(outcome)
