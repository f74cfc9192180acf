"""One subscription's consumer: it reads the source stream and the redelivery stream."""

import asyncio
import math
import secrets
from contextlib import suppress
from itertools import batched, cycle
from time import monotonic
from typing import Any

import structlog

from shf.brokers.base import (
    Backlog,
    ConsumerInfo,
    SupportsLeaderElection,
    SupportsLossDetection,
    SupportsPayloadReload,
)
from shf.brokers.buffers import FETCH_TIMEOUT, PrefetchQueue
from shf.brokers.errors import BrokerConnectionError
from shf.brokers.record import CorruptRecordError
from shf.brokers.redis.codec import Delivery, MessageDecoder, StreamKind, restore_saved_attempt
from shf.brokers.redis.connection_manager import ConnectionManager
from shf.brokers.redis.group import ConsumerGroup
from shf.brokers.redis.keys import SubscriptionKeys
from shf.brokers.redis.leader_lease import LeaderLease
from shf.brokers.redis.pending_entries import PendingEntries
from shf.brokers.redis.scripts import ScriptRunner, create_script_runner
from shf.brokers.redis.stream_watcher import StreamWatcher, Watch
from shf.config import SubscriptionConfig
from shf.core.concurrency import gather_or_cancel, wait_for_event
from shf.core.models import DeadLetter
from shf.core.states import Blocker, WorkerState

# A script blocks the server. Fetching this many entries takes about a millisecond.
MAX_FETCH_COUNT = 192
MAX_PIPELINED_FETCHES = 16
MAX_FETCH_BYTES = 4 * 2**20
RENEWALS_PER_LEASE = 3


class RedisConsumer(SupportsLeaderElection[Delivery], SupportsPayloadReload[Delivery], SupportsLossDetection):
    def __init__(
        self, subscription: SubscriptionConfig, connections: ConnectionManager, stream_watcher: StreamWatcher
    ) -> None:
        self._subscription = subscription
        self._connections = connections
        self._stream_watcher = stream_watcher
        self._keys = SubscriptionKeys(subscription)
        self._consumer_name = secrets.token_hex(8)
        self._lease_ms = round(subscription.lease * 1000)
        self._leader_lease = LeaderLease(self._lease_ms)
        self._decoder = MessageDecoder(subscription)
        self._log = structlog.get_logger(subscription=subscription.name)
        self._prefetched: PrefetchQueue[Delivery] = PrefetchQueue()
        self._pending = PendingEntries(self._log, self._schedule_poll, self.requeue)
        self._scripts: ScriptRunner | None = None
        self._first_streams = cycle([StreamKind.REDELIVERY, StreamKind.SOURCE])
        """The stream that a fetch reads first alternates, so that neither starves the other."""
        self._is_fetching = True
        self._fetch_requested = asyncio.Event()
        self._next_poll_at = 0.0
        self._poll_rescheduled = asyncio.Event()
        self._corrupt_record_count = 0

    @property
    def lost_count(self) -> int:
        return self._pending.losses.count

    async def connect(self) -> ConsumerInfo:
        scripts = await create_script_runner(self._connections, self._keys, self._consumer_name)
        group = ConsumerGroup(self._subscription, scripts)
        consumer_info, is_stream_recreated = await group.ensure(self._pending.ack_floor)
        if is_stream_recreated:
            self._pending.invalidate_source_entries()
        self._pending.max_record_bytes = scripts.connection.server.max_value_bytes
        has_new_primary = self._scripts is not None and (
            self._scripts.connection.get_address() != scripts.connection.get_address()
        )
        if has_new_primary and self._subscription.reply_subject:
            # The reply may be lost with the old primary, so an unconfirmed ack becomes a redelivery.
            for delivery in self._pending.list_registered():
                if delivery.is_settled:
                    self._pending.remove(delivery)
        await self._renew_lease(scripts, should_reconcile=True)
        await self._forget_discarded_entries(scripts)
        self._scripts = scripts
        return consumer_info

    async def run(self) -> None:
        scripts = self._get_scripts()
        await gather_or_cancel(
            [
                scripts.connection.raise_on_close(),
                self._pending.run_write_loop(scripts),
                self._run_fetch_loop(scripts),
                self._run_renewal_loop(scripts),
            ]
        )

    async def fetch(self, count: int) -> list[Delivery]:
        return await self._prefetched.take(count, self._fetch_requested.set)

    @property
    def prefetched_count(self) -> int:
        return len(self._prefetched)

    def ack(self, message: Delivery) -> None:
        self._pending.ack(message)

    def nack(self, message: Delivery, delay: float) -> None:
        self._pending.nack(message, delay)

    def requeue(self, message: Delivery) -> None:
        if message.is_ownership_lost:
            self._pending.remove(message)
        else:
            self._prefetched.put(message)

    def unload_payload(self, message: Delivery) -> bool:
        if message.is_ownership_lost:
            return False
        message.payload, message.headers, message.is_unloaded = b"", (), True
        return True

    async def reload_payload(self, message: Delivery) -> bool:
        if not message.is_unloaded:
            return True
        if (stored := await self._read_entry(self._get_scripts(), message)) is None:
            self._pending.discard_trimmed(message)
            return False
        message.payload, message.headers, message.is_unloaded = stored.payload, stored.headers, False
        return True

    async def dead_letter(self, message: Delivery, dead_letter: DeadLetter) -> None:
        await self._pending.dead_letter(self._get_scripts(), message, dead_letter)

    async def flush(self) -> None:
        await self._pending.flush()

    async def stop_fetching(self) -> None:
        self._is_fetching = False
        for delivery in self._prefetched.drain():
            self._pending.release(delivery)
        self._pending.deregister_if_idle()

    async def aclose(self) -> None:
        """Cancel the timers of in-memory retries. All tasks belong to `run`, and have ended with it."""
        self._pending.cancel_retry_timers()
        self._pending.losses.flush()

    async def get_backlog(self) -> Backlog:
        return await ConsumerGroup(self._subscription, self._get_scripts()).get_backlog()

    def get_blocker(self) -> Blocker | None:
        if not self._corrupt_record_count:
            return None
        reason = (
            f"this release cannot read {self._corrupt_record_count:,} of the stored retries or replays; "
            "other messages are still delivered"
        )
        return Blocker(WorkerState.UNREADABLE_RECORDS, reason)

    async def acquire_leadership(self) -> bool:
        return await self._leader_lease.acquire(self._get_scripts())

    async def release_leadership(self) -> None:
        await self._leader_lease.release(self._get_scripts())

    async def recover_pending(self) -> list[Delivery]:
        scripts, has_more = self._get_scripts(), True
        await self._reconcile(scripts)  # releases what `discard_pending` left under this consumer's name
        while has_more:
            trimmed_count, has_more = await scripts.run("reclaim_pending")
            self._pending.losses.add(trimmed_count)
        return self._prefetched.drain()

    def save_attempt(self, message: Delivery, delay: float = 0) -> None:
        self._pending.save_attempt(message, delay)

    def list_owned(self) -> list[Delivery]:
        return [delivery for delivery in self._pending.list_registered() if not delivery.is_settled]

    def discard_pending(self) -> None:
        self._prefetched.drain()
        self._pending.clear()

    async def _read_entry(self, scripts: ScriptRunner, message: Delivery) -> Delivery | None:
        """Return the stored entry of `message`. After a failover, its ID can belong to another message."""
        is_source_entry = message.stream_kind is StreamKind.SOURCE
        stream = self._keys.source_stream if is_source_entry else self._keys.redelivery_stream
        entries = await scripts.connection.call("XRANGE", stream, message.entry_id, message.entry_id)
        for entry_id, fields in entries:
            stored = self._decoder.decode(message.stream_kind, entry_id, fields)
            if stored.idempotency_key == message.idempotency_key:
                return stored
        return None

    async def _forget_discarded_entries(self, scripts: ScriptRunner) -> None:
        """An ack names only an ID, so that of a discarded entry could settle another process's message."""

        async def check_entry(delivery: Delivery) -> None:
            with suppress(CorruptRecordError):
                if await self._read_entry(scripts, delivery) is not None:
                    return
            self._pending.remove(delivery)

        unowned = [delivery for delivery in self._pending.list_registered() if delivery.is_ownership_lost]
        for batch in batched(unowned, MAX_FETCH_COUNT, strict=False):
            await gather_or_cancel(map(check_entry, batch))

    async def _run_fetch_loop(self, scripts: ScriptRunner) -> None:
        has_backlog = False
        while self._is_fetching:
            if self._prefetched or not self._prefetched.demand:
                self._fetch_requested.clear()
                await self._fetch_requested.wait()
                continue
            self._next_poll_at = math.inf
            # Several calls share a round trip, or a distant server would limit the throughput.
            demand = self._prefetched.demand
            call_count = min(math.ceil(demand / MAX_FETCH_COUNT), MAX_PIPELINED_FETCHES) if has_backlog else 1
            count, max_bytes = min(demand // call_count, MAX_FETCH_COUNT), MAX_FETCH_BYTES // call_count
            *_, (poll_delay_ms, cursors) = await gather_or_cancel(
                self._fetch_entries(scripts, count, max_bytes) for _ in range(call_count)
            )
            has_backlog = poll_delay_ms == 0
            if not has_backlog:
                poll_delay = min(poll_delay_ms / 1000, FETCH_TIMEOUT) if poll_delay_ms > 0 else FETCH_TIMEOUT
                self._schedule_poll(monotonic() + poll_delay)
                await self._wait_for_entries(cursors)

    async def _fetch_entries(
        self, scripts: ScriptRunner, count: int, max_bytes: int
    ) -> tuple[int, dict[bytes, bytes]]:
        """Return the poll delay of lua/fetch.lua, and each stream's cursor."""
        requires_leadership = int(bool(self._subscription.ordering))
        source, redelivery, poll_delay_ms, trimmed_count = await scripts.run(
            "fetch", count, max_bytes, self._lease_ms, int(next(self._first_streams)), requires_leadership
        )
        self._receive_entries(StreamKind.SOURCE, source[0], source[1])
        self._receive_entries(StreamKind.REDELIVERY, redelivery[0], redelivery[1])
        self._pending.losses.add(trimmed_count)
        cursors = {self._keys.source_stream: source[2], self._keys.redelivery_stream: redelivery[2]}
        return poll_delay_ms, cursors

    def _receive_entries(
        self, stream_kind: StreamKind, entries: list[Any], saved_attempt_fields: list[bytes]
    ) -> None:
        if stream_kind is StreamKind.SOURCE:
            decode = self._decoder.decode_source_entry
        else:
            decode = self._decoder.decode_redelivery_entry
        saved_attempts = dict(zip(saved_attempt_fields[::2], saved_attempt_fields[1::2], strict=True))
        register = self._pending.register
        enqueue = self._prefetched.put if self._is_fetching else self._pending.release
        for entry_id, fields in entries:
            try:
                delivery = decode(entry_id, fields)
            except CorruptRecordError as error:
                self._register_corrupt_entry(entry_id, error)
                continue
            if entry_id in saved_attempts:
                restore_saved_attempt(delivery, saved_attempts[entry_id])
            if register(delivery):
                enqueue(delivery)

    def _register_corrupt_entry(self, entry_id: bytes, error: CorruptRecordError) -> None:
        """Keep the entry pending until this process stops: a later version of shf may be able to read it."""
        placeholder = Delivery(
            "", b"", (), None, None, "", 0, StreamKind.REDELIVERY, entry_id, is_settled=True
        )
        if self._pending.register(placeholder):
            self._corrupt_record_count += 1
            self._log.error("replay cannot be read", cause=str(error))

    async def _wait_for_entries(self, cursors: dict[bytes, bytes]) -> None:
        """Wait until a stream has an entry after its cursor, or until `_next_poll_at`."""
        watch = Watch(cursors, lambda: self._schedule_poll(0))
        self._stream_watcher.add(watch)
        try:
            while (timeout := self._next_poll_at - monotonic()) > 0:
                self._poll_rescheduled.clear()
                await wait_for_event(max(timeout, 0.001), self._poll_rescheduled)
        finally:
            self._stream_watcher.discard(watch)

    def _schedule_poll(self, deadline: float) -> None:
        """Make a waiting fetch loop poll Redis no later than `deadline`, on the monotonic clock."""
        if deadline < self._next_poll_at:
            self._next_poll_at = deadline
            self._poll_rescheduled.set()

    async def _run_renewal_loop(self, scripts: ScriptRunner) -> None:
        while True:
            await asyncio.sleep(self._subscription.lease / RENEWALS_PER_LEASE)
            await self._renew_lease(scripts)

    async def _renew_lease(self, scripts: ScriptRunner, *, should_reconcile: bool = False) -> None:
        if self._subscription.paused:
            await scripts.run("mark_paused", self._lease_ms)
        if self._pending.is_deregistered:
            return
        if not await self._pending.renew_lease(scripts, self._lease_ms) or should_reconcile:
            await self._reconcile(scripts)

    async def _reconcile(self, scripts: ScriptRunner) -> None:
        await self._pending.reconcile(scripts)
        for delivery in self._prefetched.drain():
            self.requeue(delivery)  # drops those that another process took over
        self._fetch_requested.set()

    def _get_scripts(self) -> ScriptRunner:
        if self._scripts is None:
            raise BrokerConnectionError(f"{self._subscription.name} is not connected to Redis yet")
        return self._scripts
