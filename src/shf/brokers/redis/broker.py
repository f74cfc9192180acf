"""The Redis implementation of the broker contract."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress

import structlog

from shf.brokers.base import (
    Broker,
    BrokerStats,
    ConsumerInfo,
    SeekPlan,
    SeekTarget,
    SupportsConsumerListing,
    SupportsHistory,
    SupportsRequestQueue,
    SupportsSeek,
)
from shf.brokers.errors import NonRetryableBrokerError
from shf.brokers.redis.cluster import ClusterConnectionManager
from shf.brokers.redis.cluster_stream_watcher import ClusterStreamWatcher
from shf.brokers.redis.connection_manager import ConnectionManager
from shf.brokers.redis.consumer import RedisConsumer
from shf.brokers.redis.dead_letters import RedisDeadLetterCursor, count_dead_letters
from shf.brokers.redis.group import ConsumerGroup
from shf.brokers.redis.heartbeats import HeartbeatChannel
from shf.brokers.redis.history_store import RedisHistoryStore
from shf.brokers.redis.keys import GROUP_PREFIX, SubscriptionKeys
from shf.brokers.redis.rate_state import RedisRateStateStore
from shf.brokers.redis.request_store import RedisRequestStore
from shf.brokers.redis.scripts import ScriptRunner, create_script_runner
from shf.brokers.redis.sentinel import SentinelConnectionManager
from shf.brokers.redis.stream_watcher import MultiplexedStreamWatcher, StreamWatcher
from shf.brokers.redis.waiting_retries import RedisRetryCursor
from shf.config import ForwarderConfig, RedisConfig, SubscriptionConfig
from shf.core import encoding
from shf.core.concurrency import TaskSet
from shf.core.models import HeaderPairs

_MANAGED_GROUP_PATTERN = re.compile(rf"{GROUP_PREFIX}[A-Za-z0-9-]*_[0-9a-f]{{10}}")


class RedisBroker(Broker, SupportsSeek, SupportsRequestQueue, SupportsHistory, SupportsConsumerListing):
    def __init__(self, config: ForwarderConfig) -> None:
        self._connections, self._stream_watcher = _create_connections(config.redis or RedisConfig())
        self._heartbeat_channel = HeartbeatChannel(self._connections)
        self.reconfigure(config)

    def reconfigure(self, config: ForwarderConfig) -> None:
        self._connections.set_credentials(config.redis or RedisConfig())
        self._subscriptions = [
            subscription for subscription in config.subscriptions if subscription.broker == "redis"
        ]

    def create_consumer(self, subscription: SubscriptionConfig) -> RedisConsumer:
        return RedisConsumer(subscription, self._connections, self._stream_watcher)

    def create_request_store(self, subscription: SubscriptionConfig) -> RedisRequestStore:
        return RedisRequestStore(subscription, self._connections)

    def create_history_store(self, subscription: SubscriptionConfig) -> RedisHistoryStore:
        return RedisHistoryStore(subscription, self._connections)

    def create_rate_state_store(self, subscription: SubscriptionConfig) -> RedisRateStateStore:
        return RedisRateStateStore(SubscriptionKeys(subscription), self._connections)

    @asynccontextmanager
    async def open_dead_letters(
        self, subscription: SubscriptionConfig, ids: Sequence[str] = ()
    ) -> AsyncIterator[RedisDeadLetterCursor]:
        cursor = RedisDeadLetterCursor(SubscriptionKeys(subscription), self._connections, ids)
        async with aclosing(cursor):
            yield cursor

    @asynccontextmanager
    async def open_retries(self, subscription: SubscriptionConfig) -> AsyncIterator[RedisRetryCursor]:
        scripts = await self._create_script_runner(subscription)
        request_store = self.create_request_store(subscription) if subscription.requests else None
        async with aclosing(RedisRetryCursor(subscription, scripts, request_store)) as cursor:
            yield cursor

    async def validate(self, subscription: SubscriptionConfig) -> ConsumerInfo:
        return await ConsumerGroup(subscription, await self._create_script_runner(subscription)).validate()

    async def get_stats(self, subscription: SubscriptionConfig) -> BrokerStats:
        scripts = await self._create_script_runner(subscription)
        group = ConsumerGroup(subscription, scripts)
        backlog = await group.get_backlog()
        oldest_timestamp = dead_letter_count = None
        # An ACL user that may consume can lack the permission for either of these.
        if backlog.total_count:
            with suppress(NonRetryableBrokerError):
                oldest_timestamp = await group.get_oldest_timestamp()
        with suppress(NonRetryableBrokerError):
            dead_letter_count = await count_dead_letters(scripts.connection, scripts.keys)
        return BrokerStats(
            backlog,
            oldest_timestamp,
            dead_letter_count,
            source=subscription.subject,
            consumer_name=scripts.keys.group_name,
        )

    async def publish(
        self,
        subscription: SubscriptionConfig,
        subject: str | None,
        headers: HeaderPairs,
        payloads: Sequence[bytes],
    ) -> None:
        if subject not in (None, subscription.subject):
            raise NonRetryableBrokerError(
                f"cannot publish to {subject}: a Redis stream has one subject, here {subscription.subject}"
            )
        if any(name == subscription.body_field for name, _ in headers):
            raise NonRetryableBrokerError(
                f"a header cannot be named {subscription.body_field}: body-field reserves it for the body"
            )
        stream = encoding.encode(subscription.subject)
        connection = await self._connections.get_shared_connection(stream)
        header_fields = [encoding.encode(part) for header in headers for part in header]
        for value in (*payloads, *header_fields):
            connection.server.check_value_size(value)
        await connection.call_all(
            ("XADD", stream, "*", subscription.body_field, payload, *header_fields) for payload in payloads
        )

    async def list_orphaned_consumers(self) -> list[str]:
        """Check only the streams of the config: finding other streams would require a scan of all keys."""
        configured_ids = {
            (subscription.subject, subscription.storage_id) for subscription in self._subscriptions
        }
        subscriptions_by_stream = {subscription.subject: subscription for subscription in self._subscriptions}
        descriptions = []
        for stream, subscription in subscriptions_by_stream.items():
            for storage_id in await self._list_storage_ids(encoding.encode(stream)):
                if (stream, storage_id) in configured_ids:
                    continue
                scripts = await create_script_runner(
                    self._connections, SubscriptionKeys(subscription, storage_id)
                )
                if not await scripts.run("has_live_process"):
                    descriptions.append(f"the consumer group {scripts.keys.group_name} on {stream}")
        return descriptions

    async def seek(
        self, subscription: SubscriptionConfig, target: SeekTarget, approve: Callable[[SeekPlan], None]
    ) -> None:
        scripts = await self._create_script_runner(subscription)
        await ConsumerGroup(subscription, scripts).seek(target, approve)

    async def exchange_heartbeats(
        self, outgoing: asyncio.Queue[bytes], on_heartbeat: Callable[[bytes], None]
    ) -> None:
        await self._heartbeat_channel.run(outgoing, on_heartbeat)

    async def aclose(self) -> None:
        try:
            await self._stream_watcher.aclose()
        finally:
            await self._connections.aclose()

    async def _create_script_runner(self, subscription: SubscriptionConfig) -> ScriptRunner:
        return await create_script_runner(self._connections, SubscriptionKeys(subscription))

    async def _list_storage_ids(self, stream: bytes) -> list[str]:
        """Return the storage ID of each group that shf created on `stream`."""
        connection = await self._connections.get_shared_connection(stream)
        if await connection.call("TYPE", stream) != b"stream":
            return []
        names = [encoding.decode(fields[1]) for fields in await connection.call("XINFO", "GROUPS", stream)]
        return [name.removeprefix(GROUP_PREFIX) for name in names if _MANAGED_GROUP_PATTERN.fullmatch(name)]


def _create_connections(config: RedisConfig) -> tuple[ConnectionManager, StreamWatcher]:
    connection_tasks, watcher_tasks = TaskSet(_log_task_error), TaskSet(_log_task_error)
    if config.cluster:
        cluster_connections = ClusterConnectionManager(config, connection_tasks)
        return cluster_connections, ClusterStreamWatcher(cluster_connections, watcher_tasks)
    manager_class = SentinelConnectionManager if config.sentinel else ConnectionManager
    connections = manager_class(config, connection_tasks)
    return connections, MultiplexedStreamWatcher(connections, watcher_tasks)


def _log_task_error(error: BaseException) -> None:
    structlog.get_logger().error("background task failed", broker="redis", exc_info=error)
