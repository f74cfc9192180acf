"""The writes to pending entries, other than acks, that are sent to Redis in batches. Each is idempotent."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from time import monotonic

from shf.brokers.redis.codec import NANOSECONDS_PER_MS, Delivery
from shf.brokers.redis.connection import Argument

# A script blocks the server. These limits keep each call to a few milliseconds.
RELEASE_BATCH_SIZE = 1000
WRITE_BATCH_SIZE = 200
MAX_BATCH_BYTES = 2**20


@dataclass(slots=True)
class ScheduleRetry:
    delivery: Delivery
    record: bytes
    due_at: float
    """On the monotonic clock."""

    def get_arguments(self) -> tuple[Argument, ...]:
        """Return this entry's arguments for schedule_retries.lua."""
        delivery = self.delivery
        published_ms = (delivery.timestamp or 0) // NANOSECONDS_PER_MS
        # Add 1 ms, because the script rounds the server's time down.
        delay_ms = math.ceil(max(0.0, self.due_at - monotonic()) * 1000) + 1
        return (
            int(delivery.stream_kind),
            delivery.entry_id,
            delivery.idempotency_key,
            published_ms,
            delay_ms,
            self.record,
        )


@dataclass(slots=True)
class SaveAttempt:
    delivery: Delivery
    value: str

    def get_arguments(self) -> tuple[Argument, ...]:
        """Return this entry's arguments for save_attempts.lua."""
        return int(self.delivery.stream_kind), self.delivery.entry_id, self.value


@dataclass(slots=True)
class Release:
    """Unassign the entry, so that any process can claim it."""

    delivery: Delivery


@dataclass(slots=True)
class Discard:
    """Remove a trimmed entry, whose loss is already logged, from the pending entries list."""

    delivery: Delivery


class Deregister:
    """Release all entries of this process, and end its lease."""


type Operation = ScheduleRetry | SaveAttempt | Release | Discard | Deregister


@dataclass(slots=True)
class OperationGroups:
    saves: list[SaveAttempt] = field(default_factory=list)
    retries: list[ScheduleRetry] = field(default_factory=list)
    releases: list[Delivery] = field(default_factory=list)
    discards: list[Delivery] = field(default_factory=list)
    should_deregister: bool = False


def group_operations(operations: Iterable[Operation]) -> OperationGroups:
    groups = OperationGroups()
    for operation in operations:
        if isinstance(operation, Release):
            groups.releases.append(operation.delivery)
        elif isinstance(operation, ScheduleRetry):
            groups.retries.append(operation)
        elif isinstance(operation, SaveAttempt):
            groups.saves.append(operation)
        elif isinstance(operation, Discard):
            groups.discards.append(operation.delivery)
        else:
            groups.should_deregister = True
    return groups


def split_retries(retries: Iterable[ScheduleRetry]) -> Iterator[list[ScheduleRetry]]:
    """Yield batches that end at `WRITE_BATCH_SIZE` retries or `MAX_BATCH_BYTES` of records."""
    batch: list[ScheduleRetry] = []
    byte_count = 0
    for retry in retries:
        batch.append(retry)
        byte_count += len(retry.record)
        if len(batch) == WRITE_BATCH_SIZE or byte_count >= MAX_BATCH_BYTES:
            yield batch
            batch, byte_count = [], 0
    if batch:
        yield batch
