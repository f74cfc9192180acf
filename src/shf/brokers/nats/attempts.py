"""Preserves `attempt` and `failures` across redeliveries, since JetStream counts only deliveries."""

import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import batched, islice

from structlog.typing import FilteringBoundLogger

from shf.brokers.buffers import BatchWriter
from shf.brokers.errors import BrokerConnectionError, BrokerError
from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.attempt_store import AttemptRecord, AttemptStore
from shf.brokers.nats.delivery import Delivery
from shf.config import SubscriptionConfig
from shf.core.concurrency import gather_or_cancel
from shf.core.lru_cache import LruCache

# A cluster drops API requests when about 10,000 are queued.
PIPELINE_DEPTH = 500
EARLY_REDELIVERY_MARGIN = 0.5

type RecordCache = LruCache[AttemptRecord]
"""By `Delivery.delivery_id`, oldest first. It outlives a consumer, so that it covers a reload or pause."""


@dataclass(slots=True)
class _PendingWrite:
    record: AttemptRecord
    send_nak: Callable[[], None] | None
    is_done: bool = False


class AttemptTracker:
    """Writes a record before each nak, reads it for a redelivery, and deletes it after the ack."""

    def __init__(
        self,
        subscription: SubscriptionConfig,
        cache: RecordCache,
        on_delivery: Callable[[Delivery], None],
        on_idle: Callable[[], None],
        log: FilteringBoundLogger,
    ) -> None:
        self._store = AttemptStore(subscription)
        self._cache = cache
        self._on_delivery = on_delivery
        self._on_idle = on_idle
        self._log = log
        self._has_retries = subscription.strategy == "ack"
        # An ordered subscription retries in the process, so its delivery count is unrelated to attempts.
        self._uses_delivery_count = self._has_retries and not subscription.ordering
        self._has_logged_error = False
        self.unresolved: deque[Delivery] = deque()
        """Redeliveries that wait for their record, and all that arrived after them, in arrival order."""
        self._lookups: BatchWriter[None] = BatchWriter()
        self._writes: BatchWriter[_PendingWrite] = BatchWriter()
        self._deletes: BatchWriter[AttemptRecord] = BatchWriter()

    def receive(self, delivery: Delivery) -> None:
        """Deliver `delivery`, whose `attempt` is still the delivery count, once that is corrected."""
        if not self.unresolved and (delivery.attempt == 1 or self._resolve_locally(delivery)):
            self._on_delivery(delivery)
        else:
            self.unresolved.append(delivery)
            self._lookups.put(None)

    def nack(self, delivery: Delivery, delay: float) -> None:
        """Write the record and then send the nak, so that no other process reads the previous record."""
        if (send_nak := delivery.session.prepare_nak(delivery, delay)) is None:
            return
        # The record also shows a loss if the stream removes the message before its redelivery.
        is_evictable = self._has_retries and delivery.session.stream.can_evict
        if self._uses_delivery_count or is_evictable or delivery.attempt > 1 or delivery.failures:
            self._writes.put(_PendingWrite(self._create_record(delivery, delay), send_nak))
        else:
            send_nak()

    def save(self, delivery: Delivery, delay: float) -> None:
        if delivery.session.is_pending(delivery):
            self._writes.put(_PendingWrite(self._create_record(delivery, delay), None))

    def delete_record(self, delivery: Delivery) -> None:
        """Queue the deletion of its record. Call after the ack of `delivery` has been queued."""
        if delivery.record is not None:
            self._cache.pop(delivery.delivery_id, None)
            self._deletes.put(delivery.record)

    def nack_unresolved(self) -> None:
        """Return the unresolved deliveries to the server, with their records unchanged."""
        while self.unresolved:
            delivery = self.unresolved.popleft()
            if delivery.attempt == 1:
                self.nack(delivery, 0)
            else:
                delivery.session.nak(delivery, 0)

    async def flush_lookups(self) -> None:
        await self._lookups.flush()

    async def flush_writes(self) -> None:
        await self._writes.flush()

    async def flush_deletes(self) -> None:
        await self._deletes.flush()

    async def run(
        self, api: JetStreamApi, replica_count: int, flush_acks: Callable[[], Awaitable[None]]
    ) -> None:
        """Read, write and delete records.

        Ends only with BrokerConnectionError. Other errors never delay a message.
        """

        async def resolve_batch(requests: list[None]) -> None:
            for chunk in batched(requests, PIPELINE_DEPTH, strict=False):
                await self._resolve_oldest(api, len(chunk), replica_count)
            self._on_idle()

        async def write_batch(writes: list[_PendingWrite]) -> None:
            remaining_writes = [pending for pending in writes if not pending.is_done]
            for chunk in batched(remaining_writes, PIPELINE_DEPTH, strict=False):
                await self._write_records(api, [pending.record for pending in chunk], replica_count)
                for pending in chunk:
                    pending.is_done = True
                    if pending.send_nak is not None:
                        pending.send_nak()

        async def delete_batch(records: list[AttemptRecord]) -> None:
            # Until its ack is confirmed, a message can be redelivered and need its record.
            await flush_acks()
            for chunk in batched(records, PIPELINE_DEPTH, strict=False):
                await self._delete_records(api, chunk)

        await gather_or_cancel(
            [self._lookups.run(resolve_batch), self._writes.run(write_batch), self._deletes.run(delete_batch)]
        )

    def _resolve_locally(self, delivery: Delivery) -> bool:
        """Set `attempt` without a request, if no other process can have had `delivery` since its nak."""
        if not self._has_retries:
            delivery.attempt = 1
            return True
        record = self._cache.get(delivery.delivery_id)
        if record is None or record.delivery_count + 1 != delivery.delivery_count:
            return False
        if record.next_attempt_at > time.time() + EARLY_REDELIVERY_MARGIN:
            return False  # `shf retries run` has replaced the record, whose new revision its deletion needs.
        _apply_record(delivery, record)
        return True

    async def _resolve_oldest(self, api: JetStreamApi, count: int, replica_count: int) -> None:
        deliveries = list(islice(self.unresolved, count))
        redeliveries = [
            delivery
            for delivery in deliveries
            if delivery.session.is_pending(delivery)
            and delivery.delivery_count > 1
            and not self._resolve_locally(delivery)
        ]
        if redeliveries:
            await self._load_records(api, redeliveries, replica_count)
        for delivery in deliveries:
            # `nack_unresolved` may have emptied the queue during the requests.
            if self.unresolved and self.unresolved[0] is delivery:
                self.unresolved.popleft()
                if delivery.session.is_pending(delivery):
                    self._on_delivery(delivery)

    async def _load_records(self, api: JetStreamApi, deliveries: list[Delivery], replica_count: int) -> None:
        stored_records: Sequence[AttemptRecord | None] = [None] * len(deliveries)
        is_readable = False
        try:
            stored_records = await self._store.read(api, [delivery.record_key for delivery in deliveries])
            is_readable = True
        except BrokerConnectionError:
            raise
        except BrokerError as error:
            self._log_error_once(error)
        new_records: dict[AttemptRecord, Delivery] = {}
        for delivery, stored_record in zip(deliveries, stored_records, strict=True):
            cached_record = self._cache.get(delivery.delivery_id)
            if cached_record and stored_record and _get_version(cached_record) > _get_version(stored_record):
                cached_record.revision = stored_record.revision
                _apply_record(delivery, cached_record)
            elif stored_record:
                _apply_record(delivery, stored_record)
            elif not self._uses_delivery_count:
                delivery.attempt = 1
                if cached_record:
                    _apply_record(delivery, cached_record)
            else:
                delivery.attempt = delivery.delivery_count
                if cached_record:
                    delivery.failures = cached_record.failures
                if is_readable:
                    new_records[self._create_initial_record(delivery)] = delivery
        # These are stored now, so that the next crash does not count either.
        for record in await self._write_records(api, list(new_records), replica_count):
            # The store rejects writes, so the missing record does not show that no attempt failed.
            record.attempt = new_records[record].attempt = record.delivery_count

    def _create_initial_record(self, delivery: Delivery) -> AttemptRecord:
        """Return the first record of a redelivery whose last delivery ended in a crash or an expired lease.

        That delivery counts as an attempt only if a release that wrote no records may have nacked it.
        """
        if delivery.stream_sequence > delivery.session.last_unrecorded_sequence:
            delivery.attempt -= 1
        return self._create_record(delivery, 0)

    def _create_record(self, delivery: Delivery, delay: float) -> AttemptRecord:
        record = delivery.record = AttemptRecord(
            delivery.record_key,
            delivery.attempt,
            delivery.failures,
            delivery.delivery_count,
            delivery.subject,
            delivery.sequence,
            time.time() + delay,
            delivery.record.revision if delivery.record else 0,
        )
        self._cache.put(delivery.delivery_id, record)
        return record

    async def _write_records(
        self, api: JetStreamApi, records: list[AttemptRecord], replica_count: int
    ) -> list[AttemptRecord]:
        """Return the records that were not stored."""
        if not records:
            return []
        try:
            errors = await self._store.write(api, records, replica_count)
        except BrokerConnectionError:
            raise
        except BrokerError as error:
            errors = dict.fromkeys(records, error)
        if errors:
            self._log_error_once(next(iter(errors.values())))
            if self._uses_delivery_count:
                # An outdated record would make `attempt` decrease in another process.
                await self._delete_records(api, list(errors))
        return list(errors)

    async def _delete_records(self, api: JetStreamApi, records: Sequence[AttemptRecord]) -> None:
        try:
            await self._store.delete(api, [record.revision for record in records if record.revision])
        except BrokerConnectionError:
            raise
        except BrokerError:
            return  # The stream's max_age removes them.
        for record in records:
            record.revision = 0

    def _log_error_once(self, error: BrokerError) -> None:
        if not self._has_logged_error:
            self._has_logged_error = True
            fallback = (
                "counts each delivery as an attempt" if self._uses_delivery_count else "starts at attempt 1"
            )
            effect = f"deliveries continue, but a restarted process or another replica {fallback}"
            self._log.warning("cannot record attempts", cause=str(error), effect=effect)


def _apply_record(delivery: Delivery, record: AttemptRecord) -> None:
    delivery.attempt, delivery.failures, delivery.record = record.attempt, record.failures, record


def _get_version(record: AttemptRecord) -> tuple[int, int, int]:
    return record.delivery_count, record.attempt, record.failures.count if record.failures else 0
