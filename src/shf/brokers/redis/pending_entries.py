"""The pending entries that one consumer owns, from their fetch until Redis confirms their settlement."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from itertools import batched
from time import monotonic, time

from structlog.typing import FilteringBoundLogger

from shf.brokers import record
from shf.brokers.buffers import ACK_LINGER, BatchWriter
from shf.brokers.losses import LossCounter
from shf.brokers.redis.codec import Delivery, StreamKind, encode_retry_record, encode_saved_attempt
from shf.brokers.redis.group import AckFloor
from shf.brokers.redis.operations import (
    RELEASE_BATCH_SIZE,
    WRITE_BATCH_SIZE,
    Deregister,
    Discard,
    Operation,
    Release,
    SaveAttempt,
    ScheduleRetry,
    group_operations,
    split_retries,
)
from shf.brokers.redis.scripts import ScriptRunner
from shf.core.concurrency import gather_or_cancel
from shf.core.models import DeadLetter


class PendingEntries:
    """Every write is idempotent, so unconfirmed writes are sent again after a reconnect."""

    def __init__(
        self,
        log: FilteringBoundLogger,
        schedule_poll: Callable[[float], None],
        requeue: Callable[[Delivery], None],
    ) -> None:
        self._log = log
        self._schedule_poll = schedule_poll
        self._requeue = requeue
        self._deliveries: list[dict[bytes, Delivery]] = [{} for _ in StreamKind]
        """By stream kind, then by entry ID."""
        self._retry_timers: dict[Delivery, asyncio.TimerHandle] = {}
        """For the retries that are too large to store in Redis."""
        self._acks: BatchWriter[Delivery] = BatchWriter(ACK_LINGER)
        """Apart from the other writes, since a crash repeats every message whose ack waits for them."""
        self._writer: BatchWriter[Operation] = BatchWriter(ACK_LINGER)
        self._reconcile_lock = asyncio.Lock()
        self._unverified: set[Delivery] = set()
        """During `reconcile`: the deliveries that Redis has not yet listed as owned by this process."""
        self.losses = LossCounter(log, "they were trimmed or deleted from the stream, and will never be sent")
        self.ack_floor: AckFloor | None = None
        self.max_record_bytes = 0
        self.is_deregistered = False

    def register(self, delivery: Delivery) -> bool:
        """Return False if the entry is registered already, as after a failover or a recreated group."""
        deliveries_by_id = self._deliveries[delivery.stream_kind]
        registered = deliveries_by_id.setdefault(delivery.entry_id, delivery)
        if registered is delivery:
            return True
        if registered.idempotency_key != delivery.idempotency_key:
            # A failover discarded the registered entry, and another message now has its ID.
            registered.is_ownership_lost = True
            deliveries_by_id[delivery.entry_id] = delivery
            return True
        registered.is_ownership_lost = False
        self._unverified.discard(registered)
        return False

    def remove(self, delivery: Delivery) -> None:
        if self._is_registered(delivery):
            del self._deliveries[delivery.stream_kind][delivery.entry_id]

    def clear(self) -> None:
        for deliveries_by_id in self._deliveries:
            deliveries_by_id.clear()

    def invalidate_source_entries(self) -> None:
        """Drop the entries of a recreated stream, in which their acks could settle other messages."""
        for delivery in self._deliveries[StreamKind.SOURCE].values():
            delivery.is_ownership_lost = True
        self._deliveries[StreamKind.SOURCE].clear()

    def list_registered(self) -> list[Delivery]:
        return [*deliveries_by_id.values() for deliveries_by_id in self._deliveries]

    def ack(self, delivery: Delivery) -> None:
        delivery.is_settled = True
        self._acks.put(delivery)

    def nack(self, delivery: Delivery, delay: float) -> None:
        delivery.is_settled = True
        encoded_record = encode_retry_record(delivery)
        if len(encoded_record) > self.max_record_bytes:
            loop = asyncio.get_running_loop()
            self._retry_timers[delivery] = loop.call_later(delay, self._retry_from_memory, delivery)
        else:
            self._writer.put(ScheduleRetry(delivery, encoded_record, monotonic() + delay))

    def cancel_retry_timers(self) -> None:
        for timer in self._retry_timers.values():
            timer.cancel()
        self._retry_timers.clear()

    def release(self, delivery: Delivery) -> None:
        delivery.is_settled = True
        self._writer.put(Release(delivery))

    def save_attempt(self, delivery: Delivery, delay: float) -> None:
        if self._is_registered(delivery):
            self._writer.put(SaveAttempt(delivery, encode_saved_attempt(delivery, time() + delay)))

    def discard_trimmed(self, delivery: Delivery) -> None:
        """Count and release an entry that its stream no longer contains."""
        # A process that took over a retry deletes it with the ack, which is no loss.
        if not delivery.is_settled and not (
            delivery.is_ownership_lost and delivery.stream_kind is StreamKind.REDELIVERY
        ):
            self.losses.add(1)
        delivery.is_settled = True
        self._writer.put(Discard(delivery))

    def deregister_if_idle(self) -> None:
        """Queue the deletion of this consumer from the group, if all its entries are settled."""
        if not self.is_deregistered and all(delivery.is_settled for delivery in self.list_registered()):
            self.is_deregistered = True
            if self.ack_floor is not None:
                self._writer.put(Deregister())

    async def dead_letter(self, scripts: ScriptRunner, delivery: Delivery, dead_letter: DeadLetter) -> None:
        encoded_record = record.encode(dead_letter)
        scripts.connection.server.check_value_size(encoded_record)
        if self._is_registered(delivery):
            self.ack_floor = await scripts.run(
                "dead_letter", int(delivery.stream_kind), delivery.entry_id, encoded_record
            )
            self.remove(delivery)

    async def flush(self) -> None:
        await self._acks.flush()
        await self._writer.flush()

    async def run_write_loop(self, scripts: ScriptRunner) -> None:
        await gather_or_cancel(
            [
                self._acks.run(partial(self._write_acks, scripts)),
                self._writer.run(partial(self._write_operations, scripts)),
            ]
        )

    async def renew_lease(self, scripts: ScriptRunner, lease_ms: int) -> bool:
        """Renew the lease, in constant server time. Return whether Redis has the expected pending counts."""
        self.ack_floor, pending_counts = await scripts.run("renew_lease", lease_ms)
        expected_counts = [
            sum(not delivery.is_ownership_lost for delivery in deliveries_by_id.values())
            for deliveries_by_id in self._deliveries
        ]
        return bool(pending_counts == expected_counts)

    async def reconcile(self, scripts: ScriptRunner) -> None:
        """Mark the entries that another process took over, and release those from a lost response."""
        async with self._reconcile_lock:
            try:
                self._unverified = set(self.list_registered())
                for stream_kind in StreamKind:
                    await self._verify_pending(scripts, stream_kind)
                for delivery in self._unverified:
                    delivery.is_ownership_lost = True
            finally:
                self._unverified = set()

    def _is_registered(self, delivery: Delivery) -> bool:
        return self._deliveries[delivery.stream_kind].get(delivery.entry_id) is delivery

    def _retry_from_memory(self, delivery: Delivery) -> None:
        del self._retry_timers[delivery]
        delivery.is_settled = False
        self._requeue(delivery)

    async def _verify_pending(self, scripts: ScriptRunner, stream_kind: StreamKind) -> None:
        start = b"-"
        while start:
            entry_ids, start = await scripts.run("pending_page", int(stream_kind), start)
            unknown_ids = []
            for entry_id in entry_ids:
                if (delivery := self._deliveries[stream_kind].get(entry_id)) is None:
                    unknown_ids.append(entry_id)
                else:
                    delivery.is_ownership_lost = False
                    self._unverified.discard(delivery)
            if unknown_ids:
                self.losses.add(await scripts.run("release", int(stream_kind), *unknown_ids))
                self._schedule_poll(monotonic())

    async def _write_acks(self, scripts: ScriptRunner, deliveries: list[Delivery]) -> None:
        for stream_kind, entry_ids in enumerate(self._get_registered_ids(deliveries)):
            if entry_ids:
                self.ack_floor = await scripts.run("ack", stream_kind, *entry_ids)
                deliveries_by_id = self._deliveries[stream_kind]
                for entry_id in entry_ids:
                    deliveries_by_id.pop(entry_id, None)

    async def _write_operations(self, scripts: ScriptRunner, operations: list[Operation]) -> None:
        groups = group_operations(operations)
        # Before the releases: only an entry's owner may save its attempt.
        for saves in batched(groups.saves, WRITE_BATCH_SIZE, strict=False):
            await scripts.run("save_attempts", *(value for save in saves for value in save.get_arguments()))
        for retries in split_retries(groups.retries):
            await self._schedule_retries(scripts, retries)
        for deliveries in batched(groups.discards, RELEASE_BATCH_SIZE, strict=False):
            await self._release_entries(scripts, deliveries, is_loss_counted=True)
        for deliveries in batched(groups.releases, RELEASE_BATCH_SIZE, strict=False):
            await self._release_entries(scripts, deliveries, is_loss_counted=False)
        if groups.should_deregister:  # last, or it would release the entries that are being settled
            await self._acks.flush()
            await self._deregister(scripts)

    def _get_registered_ids(self, deliveries: Iterable[Delivery]) -> list[list[bytes]]:
        """Return, by stream kind, the entry IDs of the `deliveries` that are still registered."""
        entry_ids: list[list[bytes]] = [[] for _ in StreamKind]
        for delivery in deliveries:
            if self._is_registered(delivery):
                entry_ids[delivery.stream_kind].append(delivery.entry_id)
        return entry_ids

    async def _schedule_retries(self, scripts: ScriptRunner, retries: list[ScheduleRetry]) -> None:
        if retries := [retry for retry in retries if self._is_registered(retry.delivery)]:
            arguments = [value for retry in retries for value in retry.get_arguments()]
            self.ack_floor = await scripts.run("schedule_retries", *arguments)
            for retry in retries:
                self.remove(retry.delivery)
                self._schedule_poll(retry.due_at)

    async def _release_entries(
        self, scripts: ScriptRunner, deliveries: Iterable[Delivery], *, is_loss_counted: bool
    ) -> None:
        for stream_kind, entry_ids in enumerate(self._get_registered_ids(deliveries)):
            if entry_ids:
                trimmed_count = await scripts.run("release", stream_kind, *entry_ids)
                self.losses.add(0 if is_loss_counted else trimmed_count)
                for entry_id in entry_ids:
                    self._deliveries[stream_kind].pop(entry_id, None)

    async def _deregister(self, scripts: ScriptRunner) -> None:
        has_more = True
        while has_more:
            trimmed_count, has_more = await scripts.run("deregister")
            self.losses.add(trimmed_count)
