"""Looks up and lists a subscription's history."""

import asyncio
import heapq
import itertools
import math
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from operator import attrgetter

from shf.brokers.base import Broker, SupportsHistory
from shf.config import SubscriptionConfig
from shf.core.models import MAX_HISTORY_ID_LENGTH
from shf.history.format import (
    RECORDS_KIND,
    SEQUENCE_PATTERN,
    HistoryRecord,
    decode_records,
    find_record_buckets,
    get_index_bucket,
    get_key_sequence,
    get_record_bucket,
    hash_id,
)

REORDER_WINDOW_US = 2 * 10**6
"""How much later than a newer record one can be stored: blocks are by sequence, and by process."""
MAX_CLOCK_SKEW_NS = 60 * 10**9


class HistoryDisabledError(Exception):
    """The subscription has no `history` block."""


@dataclass(frozen=True, kw_only=True)
class HistoryQuery:
    """A record matches if it meets every condition that is set."""

    id: str | None = None
    """The value of `history.id`, or the `Idempotency-Key`."""
    sequence: str | None = None
    statuses: frozenset[int | None] = frozenset()
    since: int | None = None
    """Unix nanoseconds, inclusive, like `until`."""
    until: int | None = None

    def matches(self, record: HistoryRecord) -> bool:
        return (
            (self.id is None or self.id[:MAX_HISTORY_ID_LENGTH] in (record.custom_id, record.key))
            and (self.sequence is None or self.sequence == record.sequence)
            and (not self.statuses or record.status in self.statuses)
            and (self.since is None or record.time * 1000 >= self.since)
            and (self.until is None or record.time * 1000 <= self.until)
        )


def parse_sequence(text: str) -> str:
    """Raises ValueError."""
    if not SEQUENCE_PATTERN.fullmatch(text := text.strip()):
        raise ValueError("expected a stream sequence such as 42, or a Redis entry ID such as 1767225600000-0")
    return "-".join(str(int(part)) for part in text.split("-"))


class HistoryReader:
    def __init__(self, broker: Broker, subscription: SubscriptionConfig) -> None:
        """Raises HistoryDisabledError."""
        if subscription.history is None or not isinstance(broker, SupportsHistory):
            advice = (
                "add history { keep = 7d }" if isinstance(broker, SupportsHistory) else "use NATS or Redis"
            )
            raise HistoryDisabledError(f"{subscription.name} has no history: {advice}")
        self._keep = subscription.history.keep
        self._store = broker.create_history_store(subscription)

    async def find_records(self, query: HistoryQuery) -> AsyncGenerator[list[HistoryRecord]]:
        """Yield non-empty pages of the matches, oldest first. Raises BrokerError."""
        # A store deletes expired blocks with some delay.
        since = max(query.since or 0, time.time_ns() - int(self._keep * 1e9), 0)
        query = replace(query, since=since)
        if query.id is None and query.sequence is None:
            async with aclosing(self._scan(query, since)) as pages:
                async for page in pages:
                    yield page
        elif records := await self._look_up(query):
            yield sorted(records, key=attrgetter("time"))

    async def _look_up(self, query: HistoryQuery) -> list[HistoryRecord]:
        records: list[HistoryRecord] = []
        required_text = query.sequence if query.id is None else query.id[:MAX_HISTORY_ID_LENGTH]
        for bucket in await self._find_buckets(query):
            async with aclosing(self._store.read_bucket(bucket)) as pages:
                async for blocks in pages:
                    for block in blocks:
                        records += filter(query.matches, decode_records(block, required_text))
        return records

    async def _find_buckets(self, query: HistoryQuery) -> set[str]:
        if query.sequence is not None:
            return {get_record_bucket(query.sequence)}
        assert query.id is not None
        buckets = {get_record_bucket(sequence)} if (sequence := get_key_sequence(query.id)) else set()
        id_hash = hash_id(query.id[:MAX_HISTORY_ID_LENGTH])
        async with aclosing(self._store.read_bucket(get_index_bucket(id_hash))) as pages:
            async for blocks in pages:
                buckets |= {*find_record_buckets(block, id_hash) for block in blocks}
        return buckets

    async def _scan(self, query: HistoryQuery, since: int) -> AsyncGenerator[list[HistoryRecord]]:
        heap: list[tuple[int, int, HistoryRecord]] = []
        numbers = itertools.count()  # Records with one time keep their order.

        def take_older(cutoff: float) -> list[HistoryRecord]:
            taken = []
            while heap and heap[0][0] < cutoff:
                taken.append(heapq.heappop(heap)[2])
            return taken

        async with aclosing(self._store.scan(RECORDS_KIND, max(0, since - MAX_CLOCK_SKEW_NS))) as pages:
            async for blocks in pages:
                for records in map(decode_records, blocks):
                    for record in filter(query.matches, records):
                        heapq.heappush(heap, (record.time, next(numbers), record))
                    if page := take_older(records[0].time - REORDER_WINDOW_US):
                        yield page
                    await asyncio.sleep(0)  # In the daemon, deliveries go first.
        if page := take_older(math.inf):
            yield page
