"""A subscription's rate state: a field of its `state` hash, which needs no further ACL permission."""

from shf.brokers.base import RateStateStore
from shf.brokers.redis.connection_manager import ConnectionManager
from shf.brokers.redis.keys import SubscriptionKeys

RATE_STATE_FIELD = "rate"


class RedisRateStateStore(RateStateStore):
    def __init__(self, keys: SubscriptionKeys, connections: ConnectionManager) -> None:
        self._key = keys.state
        self._connections = connections

    async def load(self) -> bytes | None:
        connection = await self._connections.get_shared_connection(self._key)
        value: bytes | None = await connection.call("HGET", self._key, RATE_STATE_FIELD)
        return value

    async def save(self, value: bytes) -> None:
        connection = await self._connections.get_shared_connection(self._key)
        await connection.call("HSET", self._key, RATE_STATE_FIELD, value)
