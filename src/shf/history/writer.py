"""Collects history records in bounded memory, and writes them in batches, off the delivery path."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import batched

from shf.brokers.errors import BrokerError
from shf.brokers.history import HistoryStore
from shf.core.concurrency import wait_for_event
from shf.core.models import DeliveryResult, Message
from shf.history.format import (
    MAX_RESPONSE_BYTES,
    Outcome,
    RecordFields,
    encode_index,
    encode_records,
    format_index_line,
    get_index_bucket,
    get_record_bucket,
    hash_id,
)

FLUSH_INTERVAL = 0.5
MAX_BUFFERED_BYTES = 16 * 2**20
RECORD_OVERHEAD_BYTES = 512
MAX_TEXT_LENGTH = 300
MAX_BLOCK_BYTES = 256 * 1024
"""Before compression, and with the overhead: far below a NATS server's default max_payload."""
MAX_BLOCKS_PER_WRITE = 128
MAX_LINES_PER_BLOCK = 2048


class HistoryWriter:
    """`on_dropped` receives the number of records that will not be stored, and why."""

    def __init__(self, store: HistoryStore, on_dropped: Callable[[int, str], None]) -> None:
        self._store = store
        self._on_dropped = on_dropped
        self._records: list[RecordFields] = []
        self._buffered_bytes = 0
        self._has_records = asyncio.Event()
        self._half_full = asyncio.Event()
        self._write_lock = asyncio.Lock()

    def add(self, message: Message, outcome: Outcome, result: DeliveryResult, reason: str = "") -> None:
        if self._buffered_bytes >= MAX_BUFFERED_BYTES // 2:
            self._half_full.set()
            if self._buffered_bytes >= MAX_BUFFERED_BYTES:
                self._on_dropped(1, "the broker does not store records as fast as they are made")
                return
        if not self._records:
            self._has_records.set()
        response = result.body[:MAX_RESPONSE_BYTES].decode(errors="replace")
        self._buffered_bytes += RECORD_OVERHEAD_BYTES + len(response)
        self._records.append(
            (
                time.time_ns() // 1000,
                message.sequence or "0",
                message.idempotency_key,
                message.history_id,
                message.subject[:MAX_TEXT_LENGTH],
                message.attempt,
                outcome,
                result.status or result.overruled_status,
                None if result.duration is None else int(result.duration * 1e6),
                reason[:MAX_TEXT_LENGTH],
                response,
            )
        )

    async def run(self) -> None:
        """Run until cancelled."""
        while True:
            await self._has_records.wait()
            await wait_for_event(FLUSH_INTERVAL, self._half_full)
            await self.flush()

    async def flush(self) -> None:
        """A batch that fails is dropped: part of it may be stored, and a retry would repeat that."""
        async with self._write_lock:
            records, self._records, self._buffered_bytes = self._records, [], 0
            self._has_records.clear()
            self._half_full.clear()
            cause = "the connection or the subscription ended during the write"
            try:
                await self._write_records(records)
                records = []
            except BrokerError as error:
                cause = str(error)
            finally:
                if records:
                    self._on_dropped(len(records), cause)

    async def _write_records(self, records: Sequence[RecordFields]) -> None:
        records_by_bucket: defaultdict[str, list[RecordFields]] = defaultdict(list)
        for record in records:
            records_by_bucket[get_record_bucket(record[1])].append(record)
        lines_by_bucket: defaultdict[str, list[str]] = defaultdict(list)
        blocks = []
        for bucket, bucket_records in records_by_bucket.items():
            blocks += [(bucket, encode_records(part)) for part in _split_by_size(bucket_records)]
            for id_hash in {hash_id(record[3]) for record in bucket_records if record[3] is not None}:
                lines_by_bucket[get_index_bucket(id_hash)].append(format_index_line(id_hash, bucket))
            await asyncio.sleep(0)  # Deliveries go first.
        blocks += [
            (bucket, encode_index(part))
            for bucket, lines in lines_by_bucket.items()
            for part in batched(lines, MAX_LINES_PER_BLOCK, strict=False)
        ]
        for batch in batched(blocks, MAX_BLOCKS_PER_WRITE, strict=False):
            await self._store.append(batch)


def _split_by_size(records: list[RecordFields]) -> Iterator[Sequence[RecordFields]]:
    max_record_bytes = RECORD_OVERHEAD_BYTES + max([len(record[-1]) for record in records])
    return batched(records, MAX_BLOCK_BYTES // max_record_bytes, strict=False)
