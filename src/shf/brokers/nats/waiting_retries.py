"""Lists retries from their attempt records, and settles them without fetching them.

The server accepts an ack or a nak from any client, on a subject that has the message's sequence.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass

from shf.brokers import record
from shf.brokers.nats.api import ApiProvider, JetStreamApi
from shf.brokers.nats.attempt_store import AttemptRecord, AttemptStore
from shf.brokers.nats.attempts import EARLY_REDELIVERY_MARGIN
from shf.brokers.nats.codec import Json, StoredMessage, encode_ack_commands
from shf.brokers.nats.consumer_api import get_ack_floor, get_consumer_name
from shf.brokers.nats.dead_letters import store_dead_letter
from shf.brokers.nats.delivery import get_id_prefix
from shf.brokers.nats.ephemeral_consumer import read_pages
from shf.brokers.nats.internal_streams import StreamKind
from shf.brokers.nats.payloads import MAX_CONCURRENT_LARGE_READS
from shf.brokers.nats.record_stream import ChunkedRecordStream, parse_chunk_sequences
from shf.brokers.nats.request_index import COMPLETED_MARKER, DELETED_MARKER, RequestIndex
from shf.brokers.nats.stream import Stream
from shf.brokers.nats.stream_finder import StreamFinder
from shf.brokers.waiting_retries import RetryCursor, WaitingRetry
from shf.config import SubscriptionConfig
from shf.core.concurrency import AsyncResource, gather_or_cancel
from shf.core.encoding import encode
from shf.core.models import DeadLetter, Message

DUE_MARGIN = 2 * EARLY_REDELIVERY_MARGIN
"""A retry that is due within this time may be in flight before a request for it arrives."""
_NAK = b"-NAK"


@dataclass(slots=True, eq=False)
class _Location:
    """Where a retry is stored."""

    record: AttemptRecord
    origin: str
    sequence: int
    timestamp: int
    delivery_id: str = ""
    deduplication_id: str | None = None
    chunk_sequences: Sequence[int] = ()


class NatsRetryCursor(RetryCursor, AsyncResource):
    def __init__(self, subscription: SubscriptionConfig, get_api: ApiProvider, finder: StreamFinder) -> None:
        self._subscription = subscription
        self._get_api = get_api
        self._finder = finder
        self._consumer_name = get_consumer_name(subscription)
        self._store = AttemptStore(subscription)
        self._dead_letter_stream = ChunkedRecordStream(StreamKind.DEAD_LETTERS, subscription)
        self._replay_stream = ChunkedRecordStream(StreamKind.REPLAYS, subscription)
        self._request_index = RequestIndex(subscription.storage_id)
        self._stream_names = {"replay": self._replay_stream.name}
        self._consumer_infos: dict[str, Json] = {}
        """By origin, like the names."""
        self._replica_count = 1
        self._locations: dict[WaitingRetry, _Location] = {}
        self._reads = asyncio.Semaphore(MAX_CONCURRENT_LARGE_READS)
        self._are_stores_ready = False
        self._store_lock = asyncio.Lock()
        self._pages = self._read_pages()

    def __aiter__(self) -> AsyncIterator[list[WaitingRetry]]:
        return self._pages

    async def aclose(self) -> None:
        await self._pages.aclose()

    async def load_messages(self, retries: Sequence[WaitingRetry]) -> None:
        api = await self._get_api()
        await gather_or_cancel(self._load_message(api, retry) for retry in retries if retry.message is None)

    async def run(self, retries: Sequence[WaitingRetry]) -> None:
        """Replace each record first: that fails if a process has changed it, and a nak would be a repeat."""
        api, now = await self._get_api(), time.time()
        locations = {
            location.record: location
            for location in map(self._locations.__getitem__, retries)
            if not self._may_be_held(location.record)
        }
        for attempt_record in locations:
            attempt_record.next_attempt_at = now
        if not locations:
            return
        subjects = {item: self._get_ack_subject(location) for item, location in locations.items()}
        try:
            replaced = await self._store.replace(api, list(locations))
        except asyncio.CancelledError:
            # The records now say that they are due, so another run would skip them.
            api.connection.write(encode_ack_commands([(subject, _NAK) for subject in subjects.values()]))
            raise
        await api.connection.request_many([(subjects[item], _NAK, b"") for item in replaced])

    async def dead_letter(self, retry: WaitingRetry, dead_letter: DeadLetter) -> bool:
        api, location = await self._get_api(), self._locations[retry]
        await self._ensure_stores(api)
        if not await api.get_message(self._store.stream.name, location.record.revision):
            return False
        if self._may_be_held(location.record) and not retry.may_be_held:  # It has become due.
            return False
        await store_dead_letter(api, self._dead_letter_stream, location, dead_letter)
        if self._subscription.requests is not None:
            await self._request_index.put(api, location.record.key, COMPLETED_MARKER, expected_revision=0)
        await api.connection.request(self._get_ack_subject(location))
        await self._store.delete(api, [location.record.revision])
        await self._replay_stream.delete_messages(api, location.chunk_sequences)
        return True

    async def _ensure_stores(self, api: JetStreamApi) -> None:
        async with self._store_lock:
            if not self._are_stores_ready:
                await self._dead_letter_stream.ensure(api, self._replica_count)
                if self._subscription.requests is not None:
                    await self._request_index.ensure(api, self._replica_count)
                self._are_stores_ready = True

    async def _read_pages(self) -> AsyncGenerator[list[WaitingRetry]]:
        api, stream = await self._get_api(), self._store.stream
        if (info := await stream.get_info(api)) is None or not info["state"]["messages"]:
            return
        stream.is_ready = True
        self._replica_count = Stream.from_info(info).replica_count
        if source_name := await self._finder.resolve_name(api, self._subscription):
            self._stream_names["live"] = source_name
        last_sequence, is_first_page = info["state"]["last_seq"], True
        async with aclosing(read_pages(self._get_api, stream.name, {}, last_sequence)) as pages:
            async for messages in pages:
                await self._refresh_consumer_infos(api)
                self._locations = {}
                for message in messages:
                    # A later record replaces one that an earlier page may have had.
                    if is_first_page or message.sequence <= last_sequence:
                        self._add_retry(message)
                is_first_page = False
                yield list(self._locations)

    async def _refresh_consumer_infos(self, api: JetStreamApi) -> None:
        self._consumer_infos = {
            origin: info
            for origin, stream_name in self._stream_names.items()
            if (info := await api.get_consumer_info(stream_name, self._consumer_name))
        }

    def _add_retry(self, message: StoredMessage) -> None:
        key = message.subject.removeprefix(self._store.stream.get_subject(""))
        attempt_record = AttemptRecord.decode(key, message.data, message.sequence)
        # A message that was only returned at a stop has a record too.
        if attempt_record is None or attempt_record.failures is None:
            return
        origin, sequence, timestamp = key.split(".")
        if origin not in self._consumer_infos or int(sequence) <= get_ack_floor(self._consumer_infos[origin]):
            return
        retry = WaitingRetry(
            attempt_record.sequence or sequence,
            attempt_record.subject,
            attempt_record.attempt,
            attempt_record.failures,
            attempt_record.next_attempt_at,
            self._may_be_held(attempt_record),
        )
        self._locations[retry] = _Location(attempt_record, origin, int(sequence), int(timestamp))

    def _may_be_held(self, attempt_record: AttemptRecord) -> bool:
        return bool(self._subscription.ordering) or attempt_record.next_attempt_at < time.time() + DUE_MARGIN

    async def _load_message(self, api: JetStreamApi, retry: WaitingRetry) -> None:
        location = self._locations[retry]
        stream_name = self._stream_names[location.origin]
        if self._subscription.requests is not None:
            marker = await self._request_index.get(api, location.record.key)
            if marker is not None and marker.data == DELETED_MARKER:
                return
        async with self._reads:
            stored = await api.get_message(stream_name, location.sequence)
        if stored is None or stored.timestamp != location.timestamp:  # A recreated stream reuses sequences.
            return
        prefix = get_id_prefix(stream_name, self._consumer_name)
        key = location.delivery_id = f"{prefix}-{stored.sequence}-{stored.timestamp}"
        message = Message(
            stored.subject, stored.data, stored.headers, retry.id, stored.timestamp, key, retry.attempt
        )
        message.failures = retry.failures
        with suppress(record.CorruptRecordError):
            if location.origin == "replay":
                location.chunk_sequences = parse_chunk_sequences(stored.headers)
                data = await self._replay_stream.assemble_record(api, stored.data, location.chunk_sequences)
                record.restore_original_message(message, data)
            retry.message = message

    def _get_ack_subject(self, location: _Location) -> bytes:
        """The server only checks that the consumer sequence is between the ack floor and the last one."""
        info = self._consumer_infos[location.origin]
        return encode(
            f"$JS.ACK.{info['stream_name']}.{info['name']}.{location.record.delivery_count}"
            f".{location.sequence}.{info['delivered']['consumer_seq']}.{location.timestamp}.0"
        )
