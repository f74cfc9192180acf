"""The consumer contract for one subscription: its source stream and its replay stream, merged."""

import asyncio
from contextlib import suppress

import structlog

from shf.brokers.base import (
    Backlog,
    ConsumerInfo,
    SupportsLeaderElection,
    SupportsLossDetection,
    SupportsPayloadReload,
)
from shf.brokers.buffers import PrefetchQueue
from shf.brokers.errors import BrokerConnectionError, BrokerError
from shf.brokers.losses import LossCounter
from shf.brokers.nats.api import ApiError, ApiProvider, JetStreamApi
from shf.brokers.nats.attempts import AttemptTracker, RecordCache
from shf.brokers.nats.connection import PermissionDeniedError
from shf.brokers.nats.consumer_api import get_consumer_warnings, parse_backlog
from shf.brokers.nats.dead_letters import store_dead_letter
from shf.brokers.nats.delivery import Delivery
from shf.brokers.nats.durable_consumer import DurableConsumer
from shf.brokers.nats.eviction_monitor import EvictionMonitor
from shf.brokers.nats.internal_streams import StreamKind
from shf.brokers.nats.leader_lease import LeaderLease
from shf.brokers.nats.payloads import StreamPayloadReader
from shf.brokers.nats.presence import announce_presence
from shf.brokers.nats.probes import check_subscription_capacity
from shf.brokers.nats.record_stream import ChunkedRecordStream
from shf.brokers.nats.recovery import RecoveryQueue, wait_for_unacked
from shf.brokers.nats.replays import ReplayReader
from shf.brokers.nats.session import ConsumerSession
from shf.brokers.nats.stream import Stream
from shf.brokers.nats.streams import StreamManager, get_stream_warnings
from shf.brokers.nats.trimming import StreamTrimmer
from shf.config import SubscriptionConfig
from shf.core.concurrency import gather_or_cancel
from shf.core.models import DeadLetter
from shf.core.states import Blocker, WorkerState

STOP_LOOKUP_TIMEOUT = 0.5


class NatsConsumer(SupportsLeaderElection[Delivery], SupportsPayloadReload[Delivery], SupportsLossDetection):
    """Every background task is a child of `run`, and ends before `run` does."""

    def __init__(
        self,
        subscription: SubscriptionConfig,
        get_api: ApiProvider,
        streams: StreamManager,
        trimmer: StreamTrimmer | None,
        record_cache: RecordCache,
    ) -> None:
        self._subscription = subscription
        self._get_api = get_api
        self._streams = streams
        self._trimmer = trimmer
        log = self._log = structlog.get_logger(subscription=subscription.name)
        self._prefetched: PrefetchQueue[Delivery] = PrefetchQueue()
        self._attempts = AttemptTracker(
            subscription, record_cache, self._prefetched.put, self._request_batches, log
        )
        consumer = DurableConsumer.from_subscription(subscription)
        self._live_session = ConsumerSession(
            "live", consumer, self._attempts.receive, self._request_batches, log
        )
        self._replays = ReplayReader(subscription, self._attempts.receive, self._request_batches, log)
        self._sessions = [self._live_session]
        self._payloads = StreamPayloadReader(self._replays.stream)
        self._losses = LossCounter(log, "the stream removed them, and they will never be sent")
        self._evictions = EvictionMonitor(subscription, self._live_session, self._losses, log)
        self._recovered = RecoveryQueue(self)
        self._dead_letter_stream = ChunkedRecordStream(StreamKind.DEAD_LETTERS, subscription)
        self._is_dead_letter_store_ready = False
        self._dead_letter_store_hinted = asyncio.Event()
        self._leader_lease = LeaderLease(subscription)
        self._connected_state: tuple[JetStreamApi, Stream] | None = None

    async def connect(self) -> ConsumerInfo:
        api = await self._get_api()
        stream = await self._streams.ensure(api, self._subscription)
        result = await self._live_session.connect(api, stream)
        await self._evictions.connect(api, stream, result)
        warnings = result.warnings + get_consumer_warnings(result.info)
        warnings += await get_stream_warnings(api, stream, self._subscription)
        if self._subscription.ordering:
            await self._leader_lease.ensure_stream(api, stream.replica_count)
        self._sessions = [self._live_session]
        try:
            if self._subscription.stores_dead_letters or await self._dead_letter_stream.get_info(api):
                await self._dead_letter_stream.ensure(api, stream.replica_count)
                await self._replays.connect(api, stream.replica_count)
                self._sessions.append(self._replays.session)
        except (ApiError, PermissionDeniedError) as error:
            if self._subscription.stores_dead_letters:
                warnings.append(f"dead letters cannot be stored or replayed yet: {error}")
        # Fail before the first pull request. Each session needs a subscription, and so does the presence.
        await check_subscription_capacity(api.connection, len(self._sessions) + 1)
        self._is_dead_letter_store_ready = self._replays.session in self._sessions
        self._dead_letter_store_hinted.clear()
        if self._subscription.strategy == "ack":
            await gather_or_cancel(
                self._payloads.check_permission(api, session) for session in self._sessions
            )
        for delivery in self._prefetched.drain():
            if delivery.session.revalidate_lease(delivery):
                self._prefetched.put(delivery)
        for delivery in (*self._recovered, *self._attempts.unresolved):
            delivery.session.revalidate_lease(delivery)
        self._connected_state = api, stream
        start = result.start_description
        return ConsumerInfo(stream.name, bool(start), parse_backlog(result.info), start, warnings)

    async def run(self) -> None:
        api, stream = self._get_connected_state()
        coroutines = [
            self._live_session.run(api),
            self._replays.run(api) if self._is_dead_letter_store_ready else self._reconnect_for_replays(api),
            self._attempts.run(api, stream.replica_count, self._flush_acks),
            self._evictions.run(api),
            announce_presence(api, self._subscription.storage_id, self._dead_letter_store_hinted.set),
        ]
        if self._trimmer is not None and stream.is_managed:
            coroutines.append(self._trimmer.run_trim_loop(api, stream.name))
        await gather_or_cancel(coroutines)

    async def aclose(self) -> None:
        self._losses.flush()

    async def fetch(self, count: int) -> list[Delivery]:
        if self._recovered:
            return await self._recovered.fetch(count)
        return await self._prefetched.take(count, self._request_batches)

    @property
    def prefetched_count(self) -> int:
        return len(self._prefetched) + len(self._recovered) + len(self._attempts.unresolved)

    @property
    def lost_count(self) -> int:
        return self._losses.count

    def ack(self, message: Delivery) -> None:
        message.session.ack(message)
        if message.record is not None:
            self._attempts.delete_record(message)
        for sequence in message.chunk_sequences:
            self._replays.acked_chunks.put(sequence)

    def nack(self, message: Delivery, delay: float) -> None:
        self._attempts.nack(message, delay)

    def requeue(self, message: Delivery) -> None:
        self._prefetched.put(message)

    def unload_payload(self, message: Delivery) -> bool:
        return self._payloads.unload(message)

    async def reload_payload(self, message: Delivery) -> bool:
        if not message.is_unloaded:
            return True
        api, _ = self._get_connected_state()
        try:
            if await self._payloads.reload(api, message):
                return True
            # A 2.9 server keeps a removed message pending until it is acked.
            self.ack(message)
        except PermissionDeniedError:
            if not message.session.is_pending(message):
                return False
            if self._subscription.ordering and await self._payloads.reload_by_redelivery(api, message):
                return True
            # If the stream still has the message, the server redelivers it with its payload.
            self.nack(message, 0)
            if not self._subscription.ordering:
                return False
        self._losses.add(1)
        return False

    async def dead_letter(self, message: Delivery, dead_letter: DeadLetter) -> None:
        api, stream = self._get_connected_state()
        try:
            if not self._is_dead_letter_store_ready:
                await self._dead_letter_stream.ensure(api, stream.replica_count)
            await store_dead_letter(api, self._dead_letter_stream, message, dead_letter)
        except BrokerError:
            self._is_dead_letter_store_ready = False
            raise
        if not self._is_dead_letter_store_ready:
            self._is_dead_letter_store_ready = True
            self._dead_letter_store_hinted.set()
        self.ack(message)

    async def flush(self) -> None:
        await self._flush_acks()
        await self._attempts.flush_deletes()
        if self._replays.session in self._sessions:
            await self._replays.acked_chunks.flush()
        if self._connected_state is not None and self._live_session.consumer.expires:
            with suppress(BrokerError):
                await self._live_session.consumer.refresh_info(
                    self._connected_state[0]
                )  # Saves the position.

    async def stop_fetching(self) -> None:
        await gather_or_cancel([self._live_session.stop_fetching(), self._replays.session.stop_fetching()])
        if self._attempts.unresolved:
            with suppress(TimeoutError):
                async with asyncio.timeout(STOP_LOOKUP_TIMEOUT):
                    await self._attempts.flush_lookups()
        for delivery in self._recovered.drain() + self._prefetched.drain():
            self._attempts.nack(delivery, 0)
        self._attempts.nack_unresolved()
        self._losses.flush()

    async def get_backlog(self) -> Backlog:
        api, _ = self._get_connected_state()
        backlogs = [parse_backlog(await session.consumer.refresh_info(api)) for session in self._sessions]
        return sum(backlogs, Backlog(0, 0))

    def get_blocker(self) -> Blocker | None:
        if not any(session.is_at_ack_pending_limit for session in self._sessions):
            return None
        reason = "the messages that wait for a retry reach max_ack_pending, so the broker sends no new ones"
        return Blocker(WorkerState.TOO_MANY_RETRIES, reason)

    async def acquire_leadership(self) -> bool:
        api, _ = self._get_connected_state()
        return await self._leader_lease.acquire(api)

    async def release_leadership(self) -> None:
        api, _ = self._get_connected_state()
        await self._leader_lease.release(api)

    async def recover_pending(self) -> list[Delivery]:
        def collect_prefetched() -> None:
            self._recovered.add(self._prefetched.drain())

        api, _ = self._get_connected_state()
        await wait_for_unacked(api, self._live_session, self._log, collect_prefetched)
        await self._attempts.flush_lookups()
        collect_prefetched()
        self._recovered.sort()
        return self._recovered.take_loaded()

    def save_attempt(self, message: Delivery, delay: float = 0) -> None:
        self._attempts.save(message, delay)

    def list_owned(self) -> list[Delivery]:
        return [*session.list_pending() for session in self._sessions]

    def discard_pending(self) -> None:
        self._prefetched.drain()
        self._recovered.drain()
        self._attempts.unresolved.clear()
        for session in self._sessions:
            session.discard_pending()

    async def _flush_acks(self) -> None:
        await self._attempts.flush_writes()
        for session in self._sessions:
            await session.ack_writer.flush()

    def _request_batches(self) -> None:
        if (count := self._prefetched.demand) and not self._prefetched and not self._attempts.unresolved:
            self._live_session.request_batch(count)
            self._replays.request_batch(count)

    async def _reconnect_for_replays(self, api: JetStreamApi) -> None:
        """End `run` once the dead-letter store exists, so that the next `connect` adds the replay session."""
        while not self._is_dead_letter_store_ready:
            await self._dead_letter_store_hinted.wait()
            self._dead_letter_store_hinted.clear()
            with suppress(PermissionDeniedError):
                if await self._dead_letter_stream.get_info(api):  # Another process may have created it.
                    break
        raise BrokerError(f"{self._dead_letter_stream.name} now exists: reconnecting to consume its replays")

    def _get_connected_state(self) -> tuple[JetStreamApi, Stream]:
        """Return the API and the source stream of the last successful `connect`."""
        if self._connected_state is None:
            raise BrokerConnectionError(f"the subscription {self._subscription.name} is not connected yet")
        return self._connected_state
