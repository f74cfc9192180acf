"""Redis Streams, on Redis 7 and later and on Valkey."""

from shf.brokers.redis.broker import RedisBroker

__all__ = ["RedisBroker"]
