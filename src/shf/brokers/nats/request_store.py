"""The index and the stored responses of a request queue.

Other consumers may read the source stream, so no message is removed from it. A separate index stream
records which messages are deleted or completed, which a consumer does not report, and maps each request
name to a sequence.
"""

import asyncio
import hashlib
import math
import random
import secrets
from collections.abc import AsyncGenerator, Sequence, Set
from contextlib import aclosing, suppress
from dataclasses import dataclass
from time import monotonic, time_ns
from typing import cast

from shf.brokers import record
from shf.brokers.errors import BrokerError, NonRetryableBrokerError
from shf.brokers.nats.api import ApiProvider, JetStreamApi
from shf.brokers.nats.codec import MESSAGE_ID_HEADER, NANOSECONDS_PER_SECOND, StoredMessage, encode_headers
from shf.brokers.nats.consumer_api import get_ack_floor
from shf.brokers.nats.delivery import Delivery, Origin, format_record_key
from shf.brokers.nats.durable_consumer import DurableConsumer
from shf.brokers.nats.internal_streams import KeyValueStream, StreamKind
from shf.brokers.nats.record_stream import ChunkedRecordStream, parse_chunk_sequences
from shf.brokers.nats.request_index import (
    COMPLETED_MARKER,
    DELETED_MARKER,
    RequestIndex,
)
from shf.brokers.nats.stream import Stream
from shf.brokers.nats.stream_queries import get_stream_state, scan_backlog, scan_messages
from shf.brokers.nats.streams import StreamManager
from shf.brokers.request_store import QueuedRequestInfo, RequestStore
from shf.config import SubscriptionConfig
from shf.core.encoding import encode
from shf.core.models import Message

NAME_HEADER = "Shf-Name"
NAME_KEY_PREFIX = "name"
MAX_ADD_ATTEMPTS = 100
MAX_ADD_RETRY_DELAY = 0.05
RESERVATION_TTL = 3600
"""Seconds after which no `add` can still be using a reservation."""


@dataclass(frozen=True, slots=True)
class IndexEntry:
    """Maps a name to its request's `sequence`.

    With a `deduplication_id` it is a reservation: the request has that sequence or a later one, if it exists.
    """

    sequence: int
    deduplication_id: str = ""

    def encode(self) -> bytes:
        return f"{self.sequence} {self.deduplication_id}".strip().encode()

    @classmethod
    def decode(cls, data: bytes) -> IndexEntry:
        sequence, _, deduplication_id = data.decode().partition(" ")
        return cls(int(sequence), deduplication_id)


def hash_name(name: str) -> str:
    """Return a valid subject token for any `name`."""
    return hashlib.sha256(encode(name)).hexdigest()[:32]


class NatsRequestStore(RequestStore):
    """A request's ID is ORIGIN.SEQUENCE.TIMESTAMP, where ORIGIN is `live` or `replay`."""

    is_scan_complete = True

    def __init__(
        self, subscription: SubscriptionConfig, get_api: ApiProvider, streams: StreamManager
    ) -> None:
        assert subscription.requests is not None
        self._subscription = subscription
        self._subject = subscription.subject
        self._get_api = get_api
        self._streams = streams
        self._consumer = DurableConsumer.from_subscription(subscription)
        self._replay_stream = ChunkedRecordStream(StreamKind.REPLAYS, subscription)
        self._index = RequestIndex(subscription.storage_id)
        self._has_watermark = False
        self._responses = KeyValueStream(
            StreamKind.RESPONSES, subscription.storage_id, subscription.requests.keep_responses or 0
        )

    async def add(self, name: str, payload: bytes) -> bool:
        """Reserve `name`, publish with the reservation's deduplication ID, and then index the message.

        Concurrent writers share that ID, and the stream accepts it once. So the publish alone selects the
        winner, and a reservation without a publish does not block the name.
        """
        api = await self._get_api()
        stream = await self._streams.ensure(api, self._subscription)
        if await self._consumer.get_info(api, stream) is None:
            await self._consumer.ensure(api, stream)  # Otherwise `start = new` would skip the request.
        await self._prepare_index()
        key = _get_name_key(name)
        for _ in range(MAX_ADD_ATTEMPTS):
            started_at, stored_entry = monotonic(), await self._index.get(api, key)
            last_sequence = (await get_stream_state(api, stream.name)).get("last_seq", 0)
            if await self._resolve_entry(api, stream, stored_entry):
                return False
            reserved_id = stored_entry and IndexEntry.decode(stored_entry.data).deduplication_id
            reservation = IndexEntry(last_sequence + 1, reserved_id or secrets.token_hex(16))
            expected_revision = stored_entry.sequence if stored_entry else 0
            revision = await self._index.put(api, key, reservation.encode(), expected_revision)
            # A concurrent writer may have published since the read, and its ID expires with the window.
            elapsed_ns = (monotonic() - started_at) * NANOSECONDS_PER_SECOND
            if revision and elapsed_ns < stream.config["duplicate_window"] / 2:
                headers = [(NAME_HEADER, hash_name(name)), (MESSAGE_ID_HEADER, reservation.deduplication_id)]
                if publish_ack := await api.try_publish(self._subject, payload, encode_headers(headers)):
                    with suppress(BrokerError):  # The reservation also resolves to the message, by a scan.
                        await self._index.put(api, key, IndexEntry(publish_ack["seq"]).encode(), revision)
                    if not publish_ack.get("duplicate"):
                        return True
            await asyncio.sleep(random.uniform(0, MAX_ADD_RETRY_DELAY))
        raise BrokerError(f"cannot reserve the name within the duplicate window of {stream.name}")

    async def find(self, name: str) -> str | None:
        api = await self._get_api()
        stream = await self._streams.find(api, self._subscription)
        stored_entry = await self._index.get(api, _get_name_key(name))
        return await self._resolve_entry(api, stream, stored_entry) if stream else None

    async def scan(self) -> AsyncGenerator[list[QueuedRequestInfo]]:
        api = await self._get_api()
        if (stream := await self._streams.find(api, self._subscription)) is None:
            return
        ack_floor, last_delivered = await self._get_position(api, stream)
        marked_keys = await self._index.list_marked_keys(api)
        async with aclosing(scan_backlog(self._get_api, stream, self._subject, ack_floor + 1)) as pages:
            async for page in pages:
                yield [
                    _describe_request("live", message, message.data, message.sequence <= last_delivered)
                    for message in await self._filter_queued(api, "live", page, last_delivered, marked_keys)
                ]
        async for page in scan_messages(api, self._replay_stream.name, self._replay_stream.record_subject, 1):
            for message in await self._filter_queued(api, "replay", page, 0):
                with suppress(record.CorruptRecordError):
                    chunk_sequences = parse_chunk_sequences(message.headers)
                    data = await self._replay_stream.assemble_record(api, message.data, chunk_sequences)
                    payload = record.decode(data, "").message.payload
                    yield [_describe_request("replay", message, payload, is_started=True)]

    async def delete(self, ids: Sequence[str]) -> None:
        api = await self._prepare_index(max(int(request_id.rpartition(".")[2]) for request_id in ids))
        errors = await self._index.put_many(api, [(request_id, DELETED_MARKER) for request_id in ids])
        if error := next(filter(None, errors), None):
            raise error

    async def check_active(self, messages: Sequence[Message]) -> list[bool]:
        return await self._index.check_active(await self._get_api(), cast(Sequence[Delivery], messages))

    async def mark_completed(self, messages: Sequence[Message]) -> list[BrokerError | None]:
        api = await self._prepare_index()
        markers = [(cast(Delivery, message).record_key, COMPLETED_MARKER) for message in messages]
        return await self._index.put_many(api, markers, only_if_absent=True)

    async def prune_index(self) -> None:
        """Purge the index up to the first entry whose message may still be in its stream."""
        api = await self._get_api()
        if (stream := await self._streams.find(api, self._subscription)) is None or not stream.config:
            return
        first_sequences = {
            origin: (await get_stream_state(api, stream_name)).get("first_seq", 0)
            for origin, stream_name in (("live", stream.name), ("replay", self._replay_stream.name))
        }
        await self._index.prune(api, lambda entry: self._is_entry_needed(api, stream, entry, first_sequences))
        self._has_watermark = False  # It is lost if the store is full.

    async def store_responses(self, responses: Sequence[tuple[str, bytes]]) -> list[BrokerError | None]:
        api = await self._get_api()
        if not self._responses.is_ready:
            await self._responses.ensure(api, await self._streams.get_replica_count(api, self._subscription))
        return await self._responses.put_many(api, [(hash_name(name), data) for name, data in responses])

    async def get_response(self, name: str) -> bytes | None:
        message = await self._responses.get(await self._get_api(), hash_name(name))
        return message.data if message else None

    async def _is_entry_needed(
        self, api: JetStreamApi, stream: Stream, stored_entry: StoredMessage, first_sequences: dict[str, int]
    ) -> bool:
        """Return whether its message may exist. `first_sequences` has each origin's first stream sequence."""
        key_prefix, sequence = stored_entry.subject.split(".")[3:5]
        if key_prefix != NAME_KEY_PREFIX:
            return int(sequence) >= first_sequences.get(key_prefix, first_sequences["live"])
        if not (entry := IndexEntry.decode(stored_entry.data)).deduplication_id:
            return entry.sequence >= first_sequences["live"]
        is_recent = time_ns() - stored_entry.timestamp < RESERVATION_TTL * NANOSECONDS_PER_SECOND
        return is_recent or await self._resolve_entry(api, stream, stored_entry) is not None

    async def _resolve_entry(
        self, api: JetStreamApi, stream: Stream, stored_entry: StoredMessage | None
    ) -> str | None:
        """Return the ID of the request that a name's entry refers to, if that request is still queued."""
        ack_floor, last_delivered = await self._get_position(api, stream)
        if stored_entry is None:
            return None
        entry = IndexEntry.decode(stored_entry.data)
        name_header = NAME_HEADER, stored_entry.subject.rpartition(".")[2]
        first_sequence = max(entry.sequence, ack_floor + 1)
        last_sequence = None if entry.deduplication_id else entry.sequence
        async for page in scan_messages(api, stream.name, self._subject, first_sequence, last_sequence):
            named_messages = [message for message in page if name_header in message.headers]
            if queued_messages := await self._filter_queued(api, "live", named_messages, last_delivered):
                return _get_request_id("live", queued_messages[0])
        return None

    async def _filter_queued(
        self,
        api: JetStreamApi,
        origin: Origin,
        messages: Sequence[StoredMessage],
        last_delivered: int,
        marked_keys: Set[str] | None = None,
    ) -> list[StoredMessage]:
        """Return the `messages` that are neither deleted, nor completed since the last seek."""
        if not messages:
            return []
        watermark = await self._index.get_watermark(api) if origin == "live" else math.inf
        candidates = [
            message
            for message in messages
            if (message.timestamp <= watermark or message.sequence <= last_delivered)
            and (marked_keys is None or _get_request_id(origin, message) in marked_keys)
        ]
        markers = await self._index.get_many(
            api, [_get_request_id(origin, message) for message in candidates]
        )
        finished_sequences = {
            message.sequence
            for message, marker in zip(candidates, markers, strict=True)
            if marker and (marker.data == DELETED_MARKER or message.sequence <= last_delivered)
        }
        return [message for message in messages if message.sequence not in finished_sequences]

    async def _get_position(self, api: JetStreamApi, stream: Stream) -> tuple[int, int]:
        """Return the consumer's ack floor and its last delivered sequence."""
        if not stream.config:
            raise NonRetryableBrokerError(f"this account may not read the info of the stream {stream.name}")
        info = await self._consumer.get_info(api, stream)
        return (get_ack_floor(info), info["delivered"]["stream_seq"]) if info else (0, 0)

    async def _prepare_index(self, min_watermark: int = 0) -> JetStreamApi:
        """Return the API, once the index exists and has a watermark of at least `min_watermark`."""
        api = await self._get_api()
        if not self._index.is_ready:
            await self._index.ensure(api, await self._streams.get_replica_count(api, self._subscription))
            self._has_watermark = False
        if min_watermark or not self._has_watermark:
            await self._index.raise_watermark(api, min_watermark, await self._get_source_name(api))
            self._has_watermark = True
        return api

    async def _get_source_name(self, api: JetStreamApi) -> str:
        if name := await self._streams.finder.resolve_name(api, self._subscription):
            return name
        raise BrokerError(f"no stream stores {self._subject}")


def _get_name_key(name: str) -> str:
    return f"{NAME_KEY_PREFIX}.{hash_name(name)}"


def _get_request_id(origin: Origin, message: StoredMessage) -> str:
    return format_record_key(origin, message.sequence, message.timestamp)


def _describe_request(
    origin: Origin, message: StoredMessage, payload: bytes, is_started: bool
) -> QueuedRequestInfo:
    return QueuedRequestInfo(_get_request_id(origin, message), payload, message.timestamp, is_started)
