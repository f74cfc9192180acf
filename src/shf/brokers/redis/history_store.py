"""A subscription's history: a stream of blocks, and a sorted set that lists each bucket's entries."""

from collections.abc import AsyncGenerator, Sequence

from shf.brokers.history import HistoryStore
from shf.brokers.redis.codec import NANOSECONDS_PER_MS
from shf.brokers.redis.connection_manager import ConnectionManager
from shf.brokers.redis.keys import HistoryKeys
from shf.brokers.redis.scripts import create_script_runner
from shf.config import SubscriptionConfig


class RedisHistoryStore(HistoryStore):
    def __init__(self, subscription: SubscriptionConfig, connections: ConnectionManager) -> None:
        assert subscription.history is not None
        self._limits = round(subscription.history.keep * 1000), subscription.history.max_bytes
        self._keys = HistoryKeys(subscription)
        self._connections = connections

    async def append(self, blocks: Sequence[tuple[str, bytes]]) -> None:
        scripts = await create_script_runner(self._connections, self._keys)
        for _, block in blocks:
            scripts.connection.server.check_value_size(block)
        await scripts.run("history_append", *self._limits, *[*pair for pair in blocks])

    async def read_bucket(self, bucket: str) -> AsyncGenerator[list[bytes]]:
        scripts, last_id = await create_script_runner(self._connections, self._keys), b""
        while last_id is not None:
            blocks, last_id = await scripts.run("history_bucket_page", bucket, last_id)
            yield blocks

    async def scan(self, kind: str, since: int) -> AsyncGenerator[list[bytes]]:
        scripts, prefix = await create_script_runner(self._connections, self._keys), f"{kind}.".encode()
        entries, end_id = await scripts.run("history_page", since // NANOSECONDS_PER_MS, "")
        while entries:
            yield [block for _, (bucket, block) in entries if bucket.startswith(prefix)]
            if entries[-1][0] == end_id:
                return
            entries, _ = await scripts.run("history_page", b"(" + entries[-1][0], end_id)
