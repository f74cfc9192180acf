"""Waits for new entries on a Redis Cluster, where one XREAD cannot cover streams in different slots."""

import asyncio
from dataclasses import dataclass, field

from redis.crc import key_slot

from shf.brokers.errors import BrokerError
from shf.brokers.redis.cluster import ClusterConnectionManager
from shf.brokers.redis.connection import Connection
from shf.brokers.redis.stream_watcher import BLOCK_TIMEOUT_MS, ERROR_DELAY, TASK_NAME, StreamWatcher, Watch
from shf.core.concurrency import TaskSet, wait_for_event

# A reader without a watch closes its connection after this many seconds.
READER_IDLE_TIMEOUT = 30.0

type StreamKeys = tuple[bytes, ...]


@dataclass
class _Reader:
    watches: set[Watch] = field(default_factory=set)
    watch_added: asyncio.Event = field(default_factory=asyncio.Event)
    connection: Connection | None = None


class ClusterStreamWatcher(StreamWatcher):
    """Has one reader, with its own connection, for each subscription.

    A read that is still blocked for an earlier watch also serves the next one, whose cursors are not lower.
    """

    def __init__(self, connections: ClusterConnectionManager, tasks: TaskSet) -> None:
        """Take ownership of `tasks`, which holds the tasks that read."""
        self._connections = connections
        self._tasks = tasks
        self._readers: dict[StreamKeys, _Reader] = {}
        self._is_closed = False

    def add(self, watch: Watch) -> None:
        if self._is_closed:
            return
        keys = tuple(watch.cursors)
        if (reader := self._readers.get(keys)) is None:
            reader = self._readers[keys] = _Reader()
            self._tasks.spawn(self._run_read_loop(keys, reader), TASK_NAME)
        reader.watches.add(watch)
        reader.watch_added.set()

    def discard(self, watch: Watch) -> None:
        if reader := self._readers.get(tuple(watch.cursors)):
            reader.watches.discard(watch)

    async def aclose(self) -> None:
        self._is_closed = True
        await self._tasks.cancel()

    async def _run_read_loop(self, keys: StreamKeys, reader: _Reader) -> None:
        try:
            while reader.watches or await _wait_for_watch(reader):
                if reader.watches and await self._read_streams(reader, next(iter(reader.watches)).cursors):
                    watches, reader.watches = reader.watches, set()
                    for watch in watches:
                        watch.on_new_entries()
        finally:
            del self._readers[keys]
            await _close_connection(reader)

    async def _read_streams(self, reader: _Reader, cursors: dict[bytes, bytes]) -> bool:
        """Return whether the consumer should fetch. After an error its fetch follows the slot, or fails."""
        try:
            owner = (await self._connections.get_owner_connection(key_slot(next(iter(cursors))))).address
            if not (reader.connection and reader.connection.is_open and reader.connection.address == owner):
                await _close_connection(reader)
                reader.connection = await self._connections.connect(owner)
            options = "COUNT", 1, "BLOCK", BLOCK_TIMEOUT_MS
            return bool(
                await reader.connection.call("XREAD", *options, "STREAMS", *cursors, *cursors.values())
            )
        except BrokerError:
            await asyncio.sleep(ERROR_DELAY)
            return True


async def _wait_for_watch(reader: _Reader) -> bool:
    reader.watch_added.clear()
    return await wait_for_event(READER_IDLE_TIMEOUT, reader.watch_added)


async def _close_connection(reader: _Reader) -> None:
    if reader.connection is not None:
        await reader.connection.aclose()
