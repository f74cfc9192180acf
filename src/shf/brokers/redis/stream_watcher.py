"""Waits for new entries for all idle consumers, with XREAD on a few connections."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from shf.brokers.errors import BrokerError
from shf.brokers.reconnect import LazyConnection
from shf.brokers.redis.codec import decode_entry_id
from shf.brokers.redis.connection import Connection
from shf.brokers.redis.connection_manager import ConnectionManager
from shf.core.concurrency import AsyncResource, TaskSet

BLOCK_TIMEOUT_MS = 1000
CONNECTION_POOL_SIZE = 8
POLL_INTERVAL = 0.01
ERROR_DELAY = 0.25
TASK_NAME = "redis stream watcher"


@dataclass(eq=False)
class Watch:
    cursors: dict[bytes, bytes]
    """By stream key: the ID after which an entry is new."""
    on_new_entries: Callable[[], None]
    is_idle: bool = False
    """Whether it has waited for some time, so that the multiplexed read includes it."""


class StreamWatcher(AsyncResource, Protocol):
    def add(self, watch: Watch) -> None:
        """Call `watch.on_new_entries` once, when an entry arrives. The call can be spurious."""

    def discard(self, watch: Watch) -> None: ...


class MultiplexedStreamWatcher(StreamWatcher):
    """Repeats one blocking XREAD, the multiplexed read, for all idle watches.

    A blocked XREAD cannot be extended to more streams. So a new watch starts on a pooled connection or, if
    the pool is exhausted, is polled until the next multiplexed read. XREAD claims no entries, so a lost
    response loses nothing.
    """

    def __init__(self, connections: ConnectionManager, tasks: TaskSet) -> None:
        """Take ownership of `tasks`, which holds the tasks that read."""
        self._connections = connections
        self._multiplexed_connection = connections.create_dedicated_connection()
        self._idle_connections = [
            connections.create_dedicated_connection() for _ in range(CONNECTION_POOL_SIZE)
        ]
        self._watches: set[Watch] = set()
        self._multiplexed_watches: set[Watch] = set()
        self._unassigned_watches: set[Watch] = set()
        """The watches that no blocking read includes yet."""
        self._tasks = tasks
        self._multiplexed_read_task: asyncio.Task[None] | None = None
        self._assignment_task: asyncio.Task[None] | None = None
        self._is_closed = False

    def add(self, watch: Watch) -> None:
        if not self._is_closed:
            self._watches.add(watch)
            self._schedule_read({watch})

    def discard(self, watch: Watch) -> None:
        self._watches.discard(watch)
        self._unassigned_watches.discard(watch)

    async def aclose(self) -> None:
        self._is_closed = True
        self._watches.clear()
        self._unassigned_watches.clear()
        await self._tasks.cancel()

    def _schedule_read(self, watches: set[Watch]) -> None:
        self._unassigned_watches |= watches
        if self._unassigned_watches and not _is_running(self._assignment_task):
            self._assignment_task = self._tasks.spawn(self._assign_watches(), TASK_NAME)

    async def _assign_watches(self) -> None:
        """Read for the unassigned watches on a pooled connection, or poll until they are multiplexed."""
        while self._unassigned_watches:
            is_pool_exhausted = not self._idle_connections
            should_multiplex = is_pool_exhausted or any(watch.is_idle for watch in self._unassigned_watches)
            if should_multiplex and not _is_running(self._multiplexed_read_task):
                self._multiplexed_read_task = self._tasks.spawn(self._run_multiplexed_read_loop(), TASK_NAME)
            if is_pool_exhausted:
                await self._read_streams(None, self._unassigned_watches.copy())
                await asyncio.sleep(POLL_INTERVAL)
            else:
                watches, self._unassigned_watches = self._unassigned_watches, set()
                connection = self._idle_connections.pop()
                self._tasks.spawn(self._read_on_pooled_connection(connection, watches), TASK_NAME)

    async def _run_multiplexed_read_loop(self) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            # A busy subscription stays on a pooled connection: it would end this large read constantly.
            idle_watches = {watch for watch in self._watches if watch.is_idle}
            self._multiplexed_watches = self._unassigned_watches | idle_watches
            for watch in self._unassigned_watches:
                watch.is_idle = True
            self._unassigned_watches.clear()
            if not self._multiplexed_watches:
                return
            await self._read_streams(self._multiplexed_connection, self._multiplexed_watches)

    async def _read_on_pooled_connection(
        self, connection: LazyConnection[Connection], watches: set[Watch]
    ) -> None:
        await self._read_streams(connection, watches)
        self._idle_connections.append(connection)
        for watch in watches:
            watch.is_idle = True
        self._schedule_read((watches & self._watches) - self._multiplexed_watches)

    async def _read_streams(
        self, dedicated_connection: LazyConnection[Connection] | None, watches: set[Watch]
    ) -> None:
        """Notify the `watches` that have new entries. Block only if there is a `dedicated_connection`."""
        cursors: dict[bytes, bytes] = {}
        for watch in watches:
            for key, cursor in watch.cursors.items():
                cursors[key] = min(cursor, cursors[key], key=decode_entry_id) if key in cursors else cursor
        options = ("BLOCK", BLOCK_TIMEOUT_MS) if dedicated_connection else ()
        try:
            connection = await (
                dedicated_connection.get()
                if dedicated_connection
                else self._connections.get_any_shared_connection()
            )
            response = await connection.call(
                "XREAD", "COUNT", 1, *options, "STREAMS", *cursors, *cursors.values()
            )
        except BrokerError:
            # One bad key fails the whole XREAD. Notify all: the affected consumer's fetch reports the error.
            await asyncio.sleep(ERROR_DELAY)
            response = [(key, None) for key in cursors]
        ready_keys = {key for key, _ in response or ()}
        for watch in watches & self._watches:
            if not ready_keys.isdisjoint(watch.cursors):
                self.discard(watch)
                watch.on_new_entries()


def _is_running(task: asyncio.Task[None] | None) -> bool:
    return task is not None and not task.done()
