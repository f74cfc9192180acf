"""History's stored format, and its limits when the store fails."""

import asyncio
import random
from compression import zstd
from types import SimpleNamespace

import pytest

from shf.brokers.errors import BrokerError
from shf.brokers.record import CorruptRecordError
from shf.config import HistoryConfig
from shf.core.models import DeliveryResult, Message
from shf.history import writer as writer_module
from shf.history.format import decode_records, get_index_bucket, get_record_bucket, hash_id
from shf.history.reader import HistoryQuery, HistoryReader
from shf.history.writer import HistoryWriter


class MemoryStore:
    """Also the broker."""

    def __init__(self):
        self.blocks = []
        self.read_count = 0
        self.error = None

    def create_history_store(self, subscription):
        return self

    async def append(self, blocks):
        if self.error:
            raise self.error
        self.blocks += blocks

    async def read_bucket(self, bucket):
        blocks = [block for name, block in self.blocks if name == bucket]
        self.read_count += len(blocks)
        yield blocks


def add_record(writer, sequence, custom_id=None):
    message = Message(
        "orders\udcff", b"", (), str(sequence), None, f"key-{sequence}", 1, history_id=custom_id
    )
    writer.add(message, "delivered", DeliveryResult(200))


def test_lookup_finds_exactly_the_records_of_an_id_and_reads_few_blocks():
    async def run():
        rng, store = random.Random(1), MemoryStore()
        writer = HistoryWriter(store, on_dropped=pytest.fail)
        ids = [f"order {rng.randrange(15_000)} \udcff\n" for _ in range(20_000)]
        for sequence, custom_id in enumerate(ids):
            add_record(writer, sequence, custom_id)
            if rng.random() < 0.002:
                await writer.flush()
        await writer.flush()
        reader = HistoryReader(store, SimpleNamespace(history=HistoryConfig()))
        for custom_id in rng.sample(ids, 20):
            records = [*page async for page in reader.find_records(HistoryQuery(id=custom_id))]
            assert [int(record.sequence) for record in records] == [
                sequence for sequence, other_id in enumerate(ids) if other_id == custom_id
            ]
        assert store.read_count / 20 < len(store.blocks) / 100

    asyncio.run(run())


def test_records_are_dropped_and_counted_beyond_the_buffer_and_when_the_store_refuses(monkeypatch):
    monkeypatch.setattr(writer_module, "MAX_BUFFERED_BYTES", 10 * writer_module.RECORD_OVERHEAD_BYTES)
    store, dropped_counts = MemoryStore(), []
    writer = HistoryWriter(store, lambda count, _cause: dropped_counts.append(count))
    store.error = BrokerError("full")

    for sequence in range(12):
        add_record(writer, sequence)
    asyncio.run(writer.flush())
    store.error = None
    add_record(writer, 12)
    asyncio.run(writer.flush())

    assert dropped_counts == [1, 1, 10]
    assert [record.sequence for _, block in store.blocks for record in decode_records(block)] == ["12"]


def test_stored_format_is_stable():
    data = b'[[1767225600000000,"7","key","8812","orders",2,"failed",503,1500,"status 503","busy"]]'

    (record,) = decode_records(b"1\n" + zstd.compress(data))

    assert list(record.to_summary_dict().values()) == [
        "2026-01-01T00:00:00.000Z", "8812", "7", "key", "orders", 2, "failed", 503, 0.0015,
        "status 503", "busy",
    ]  # fmt: skip
    assert [get_record_bucket("1024"), get_record_bucket("1024-512")] == ["records.2", "records.2-1"]
    assert get_index_bucket(hash_id("123456789")) == f"ids.{0xCBF43926 % 256}"
    with pytest.raises(CorruptRecordError, match="upgrade shf"):
        decode_records(b"2\n" + zstd.compress(data))
