"""The broker contract for NATS JetStream. All subscriptions share one connection."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from shf.brokers.base import (
    Backlog,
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
from shf.brokers.call_batcher import CallBatcher
from shf.brokers.errors import BrokerError, NonRetryableBrokerError
from shf.brokers.nats import heartbeats
from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.attempts import RecordCache
from shf.brokers.nats.codec import encode_headers
from shf.brokers.nats.connection_manager import ConnectionManager
from shf.brokers.nats.consumer import NatsConsumer
from shf.brokers.nats.consumer_api import (
    get_consumer_warnings,
    parse_backlog,
)
from shf.brokers.nats.dead_letters import NatsDeadLetterCursor
from shf.brokers.nats.durable_consumer import DurableConsumer
from shf.brokers.nats.history_store import NatsHistoryStore
from shf.brokers.nats.orphans import list_orphaned_consumers
from shf.brokers.nats.preflight import Preflight
from shf.brokers.nats.rate_state import NatsRateStateStore
from shf.brokers.nats.request_store import NatsRequestStore
from shf.brokers.nats.seek import seek_consumer
from shf.brokers.nats.stats import collect_stats, get_replay_backlog
from shf.brokers.nats.stream_queries import count_initial_backlog
from shf.brokers.nats.streams import StreamManager, get_stream_warnings
from shf.brokers.nats.trimming import StreamTrimmer
from shf.brokers.nats.waiting_retries import NatsRetryCursor
from shf.config import ForwarderConfig, SubscriptionConfig
from shf.core.concurrency import gather_or_cancel
from shf.core.encoding import encode
from shf.core.lru_cache import LruCache
from shf.core.models import HeaderPairs
from shf.core.subjects import is_covered, is_publishable


class NatsBroker(Broker, SupportsSeek, SupportsRequestQueue, SupportsHistory, SupportsConsumerListing):
    def __init__(self, config: ForwarderConfig) -> None:
        self._domain = config.nats.domain
        self._api_prefix = config.nats.api_prefix
        self._api: JetStreamApi | None = None
        self._connection_manager = ConnectionManager(config.nats)
        self._streams = StreamManager(config)
        self._preflight = Preflight(self._streams)
        self._record_cache: RecordCache = LruCache()
        self._publish_batchers: dict[tuple[str, Sequence[str]], CallBatcher[tuple[bytes, bytes], None]] = {}
        """By a subject that has a stream, and the subscription's subjects that cover it."""
        create_config = config.nats.create_stream
        self._trimmer = None if create_config is None else StreamTrimmer(create_config.keep_delivered)

    async def aclose(self) -> None:
        await self._connection_manager.aclose()

    def reconfigure(self, config: ForwarderConfig) -> None:
        self._streams.reconfigure(config)
        self._connection_manager.config = config.nats

    def create_consumer(self, subscription: SubscriptionConfig) -> NatsConsumer:
        return NatsConsumer(
            subscription,
            self._get_api,
            self._streams,
            self._trimmer,
            self._record_cache,
        )

    def create_request_store(self, subscription: SubscriptionConfig) -> NatsRequestStore:
        return NatsRequestStore(subscription, self._get_api, self._streams)

    def create_history_store(self, subscription: SubscriptionConfig) -> NatsHistoryStore:
        return NatsHistoryStore(subscription, self._get_api, self._streams)

    def create_rate_state_store(self, subscription: SubscriptionConfig) -> NatsRateStateStore:
        return NatsRateStateStore(subscription, self._get_api, self._streams)

    def open_dead_letters(
        self, subscription: SubscriptionConfig, ids: Sequence[str] = ()
    ) -> NatsDeadLetterCursor:
        return NatsDeadLetterCursor(subscription, self._get_api, ids)

    def open_retries(self, subscription: SubscriptionConfig) -> NatsRetryCursor:
        return NatsRetryCursor(subscription, self._get_api, self._streams.finder)

    async def validate(self, subscription: SubscriptionConfig) -> ConsumerInfo:
        api = await self._get_api()
        stream = await self._streams.find(api, subscription)
        warnings = await self._preflight.check(api, subscription, self._streams.subscriptions)
        if stream is None:
            return ConsumerInfo("a stream that shf will create", True, Backlog(0, 0), warnings=warnings)
        warnings += await get_stream_warnings(api, stream, subscription)
        consumer = DurableConsumer.from_subscription(subscription)
        if (info := await consumer.get_info(api, stream)) is not None:
            backlog = parse_backlog(info) + await get_replay_backlog(api, subscription)
            warnings += get_consumer_warnings(info) + await consumer.check_update(api, stream, info)
            return ConsumerInfo(stream.name, False, backlog, warnings=warnings)
        if not stream.config:
            warnings.append("this account may not read the stream's info, so its messages are not counted")
        ready_count = await count_initial_backlog(api, stream, subscription) if stream.config else 0
        return ConsumerInfo(stream.name, True, Backlog(ready_count, 0), warnings=warnings)

    async def get_stats(self, subscription: SubscriptionConfig) -> BrokerStats:
        return await collect_stats(await self._get_api(), self._streams.finder, subscription)

    async def publish(
        self,
        subscription: SubscriptionConfig,
        subject: str | None,
        headers: HeaderPairs,
        payloads: Sequence[bytes],
    ) -> None:
        subject = subject or subscription.subject
        key = subject, subscription.subjects
        if (batcher := self._publish_batchers.get(key)) is None:
            await self._prepare_subject(subscription, subject)
            batcher = self._publish_batchers.setdefault(
                key, CallBatcher(partial(self._publish_batch, subject))
            )
        header_block = encode_headers(headers)
        try:
            await gather_or_cancel([batcher.call((payload, header_block)) for payload in payloads])
        except BrokerError:
            self._publish_batchers.pop(key, None)  # Its stream may have been deleted.
            raise

    async def exchange_heartbeats(
        self, outgoing: asyncio.Queue[bytes], on_heartbeat: Callable[[bytes], None]
    ) -> None:
        await heartbeats.exchange_heartbeats(await self._get_api(), outgoing, on_heartbeat)

    async def seek(
        self, subscription: SubscriptionConfig, target: SeekTarget, approve: Callable[[SeekPlan], None]
    ) -> None:
        await seek_consumer(self._get_api, self._streams, subscription, target, approve)

    async def list_orphaned_consumers(self) -> list[str]:
        return await list_orphaned_consumers(await self._get_api(), self._streams)

    async def _prepare_subject(self, subscription: SubscriptionConfig, subject: str) -> None:
        if not is_publishable(subject) or not is_covered(subject, subscription.subjects):
            raise NonRetryableBrokerError(
                f"cannot publish to {subject!r}: --subject must match {subscription.subject} "
                "and contain no wildcards or spaces"
            )
        await self._streams.ensure_listener(await self._get_api(), subscription, subject)

    async def _publish_batch(
        self, subject: str, messages: list[tuple[bytes, bytes]]
    ) -> list[BrokerError | None]:
        api = await self._get_api()
        return await api.publish_many([(encode(subject), *message) for message in messages])

    async def _get_api(self) -> JetStreamApi:
        connection = await self._connection_manager.get_connection()
        if self._api is None or self._api.connection is not connection:
            self._api = JetStreamApi(connection, self._domain, self._api_prefix)
        return self._api
