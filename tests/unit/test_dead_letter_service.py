"""`DeadLetterService`, over an in-memory store."""

import asyncio
import json
import random
import tracemalloc
from contextlib import asynccontextmanager
from itertools import batched
from types import SimpleNamespace

import pytest

from shf.core.models import DeadLetter, Message
from shf.core.selection import MessageFilter, MessageSnapshot
from shf.dead_letters import service as service_module
from shf.dead_letters.service import DeadLetterService
from shf.dead_letters.views import DeadLetterView
from shf.request_queue.dead_letters import QueuedRequestRedactor

STORE_PAGE_SIZE = 32
LIMIT = 50


def create_dead_letter(dead_letter_id, dead_lettered_at, payload=b""):
    message = Message("orders", payload, [("X-Token", "header-secret")], None, None, "key", 1)
    return DeadLetter(message, dead_lettered_at, "status 400", 400, b"", dead_letter_id)


class MemoryStore:
    """A broker and its cursor. Unless `is_ordered`, each scan has a different order."""

    def __init__(self, count, *, is_ordered, create_payload=bytes):
        self.is_ordered = is_ordered
        self.read_count = 0
        self._indexes = list(range(count))
        self._create_payload = create_payload
        self._random = random.Random(0)

    @asynccontextmanager
    async def open_dead_letters(self, _subscription, _ids):
        if not self.is_ordered:
            self._random.shuffle(self._indexes)
        yield self

    async def __aiter__(self):
        for indexes in batched(self._indexes, STORE_PAGE_SIZE, strict=False):
            self.read_count += len(indexes)
            # Groups of seven share a timestamp.
            yield [create_dead_letter(f"{index:06}", index // 7, self._create_payload()) for index in indexes]


def list_page(store, skip):
    service = DeadLetterService(store, SimpleNamespace(requests=None), QueuedRequestRedactor())
    return asyncio.run(service.list_page(MessageFilter(), skip, LIMIT))


@pytest.fixture
def small_buffers(monkeypatch):
    """Make a `skip` above 60 take several scans."""
    monkeypatch.setattr(service_module, "MAX_BUFFERED_SUMMARY_COUNT", 60)
    monkeypatch.setattr(service_module, "MAX_BUFFERED_KEY_COUNT", 100)


@pytest.mark.usefixtures("small_buffers")
@pytest.mark.parametrize("is_ordered", [True, False])
@pytest.mark.parametrize("skip", [0, 50, 60, 61, 100, 149, 249, 250, 299, 300, 10**14])
def test_list_page_returns_oldest_dead_letters_after_skip(is_ordered, skip):
    page = list_page(MemoryStore(300, is_ordered=is_ordered), skip)

    assert [int(summary["id"]) for summary in page.summaries] == list(range(300)[skip : skip + LIMIT])
    assert page.has_more == (skip + LIMIT < 300)


def test_list_page_stops_reading_ordered_store_after_page():
    store = MemoryStore(10_000, is_ordered=True)

    list_page(store, skip=50)

    assert store.read_count == 4 * STORE_PAGE_SIZE


@pytest.mark.usefixtures("small_buffers")
def test_list_page_memory_is_independent_of_store_size_and_skip():
    store = MemoryStore(2000, is_ordered=False)
    tracemalloc.start()
    try:
        list_page(store, skip=1500)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak_bytes < 300_000  # 1,550 summaries take over 1 MB.


def test_list_page_retains_no_payloads():
    payload_bytes = 100_000
    store = MemoryStore(1000, is_ordered=False, create_payload=lambda: bytes(payload_bytes))
    tracemalloc.start()
    try:
        list_page(store, skip=500)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak_bytes < 3 * STORE_PAGE_SIZE * payload_bytes


def test_snapshot_excludes_reused_and_partially_matching_ids(monkeypatch):
    monkeypatch.setattr("shf.core.selection.SNAPSHOT_BUCKET_COUNT", 1)

    def create_view(dead_letter_id, dead_lettered_at):
        return DeadLetterView(create_dead_letter(dead_letter_id, dead_lettered_at), None)

    snapshot = MessageSnapshot()
    snapshot.update([create_view("12", 34), create_view("a'\n5 'b", 6)])

    assert create_view("12", 34) in snapshot
    for dead_letter_id, dead_lettered_at in ("12", 35), ("1", 34), ("12", 4), ("a", 6), ("b", 5):
        assert create_view(dead_letter_id, dead_lettered_at) not in snapshot


def test_request_queue_is_redacted_and_redactor_cannot_be_omitted():
    payload = json.dumps({"url": "http://127.0.0.1:1/", "json": {"password": "body-secret"}}).encode()
    store = MemoryStore(1, is_ordered=True, create_payload=lambda: payload)
    request_queue = SimpleNamespace(requests=object())
    views = []

    with pytest.raises(TypeError, match="request_redactor"):
        DeadLetterService(store, request_queue)
    service = DeadLetterService(store, request_queue, QueuedRequestRedactor())
    asyncio.run(service.scan(MessageFilter(), views.extend))

    (view,) = views
    assert "secret" not in repr((view, view.get_redacted_content(), view.to_detail_dict()))
    assert view.unredacted.message.payload == payload
