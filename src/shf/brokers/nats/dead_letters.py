"""Stores, reads, replays and deletes dead letters. An ID is the sequence of the record's first chunk."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Protocol
from zlib import crc32

from shf.brokers import record
from shf.brokers.base import DeadLetterCursor
from shf.brokers.nats.api import ApiProvider, JetStreamApi
from shf.brokers.nats.codec import StoredMessage
from shf.brokers.nats.ephemeral_consumer import read_pages
from shf.brokers.nats.internal_streams import StreamKind
from shf.brokers.nats.presence import notify_consumers
from shf.brokers.nats.record_stream import SEQUENCE_PATTERN, ChunkedRecordStream, parse_chunk_sequences
from shf.brokers.nats.stream import Stream
from shf.config import SubscriptionConfig
from shf.core.concurrency import AsyncResource, gather_or_cancel
from shf.core.models import DeadLetter


class DeadLetterSource(Protocol):
    """The IDs of a `Delivery`."""

    delivery_id: str
    deduplication_id: str | None


async def store_dead_letter(
    api: JetStreamApi, stream: ChunkedRecordStream, delivery: DeadLetterSource, dead_letter: DeadLetter
) -> None:
    """Store `dead_letter`, unless `stream` still has a recent one of the same delivery.

    The deduplication ID is `delivery_id`, so a replay that fails again is not a duplicate of its original.
    The server also remembers the ID of a deleted dead letter, whose message a seek can deliver again. The
    next ID then includes the deleted sequence, so that a retry in another process derives the same one.
    """
    data = record.encode(dead_letter)
    while True:
        earlier_sequence = await stream.append(api, data, delivery.deduplication_id or delivery.delivery_id)
        if earlier_sequence is None or await stream.has_message(api, earlier_sequence):
            return
        delivery.deduplication_id = f"{delivery.delivery_id}-{earlier_sequence}"


class NatsDeadLetterCursor(DeadLetterCursor, AsyncResource):
    """Reads the dead letters with `ids`, or all of them through an ephemeral consumer."""

    def __init__(self, subscription: SubscriptionConfig, get_api: ApiProvider, ids: Sequence[str]) -> None:
        self._get_api = get_api
        self._stream = ChunkedRecordStream(StreamKind.DEAD_LETTERS, subscription)
        self._replay_stream = ChunkedRecordStream(StreamKind.REPLAYS, subscription)
        self._storage_id = subscription.storage_id
        self._replica_count = 1
        self._sequences_by_id: dict[str, list[int]] = {}
        """The sequences of all chunks of each dead letter in the current page."""
        self._pages = self._read_pages(ids)

    @property
    def is_ordered(self) -> bool:
        return True

    def __aiter__(self) -> AsyncIterator[list[DeadLetter]]:
        return self._pages

    async def aclose(self) -> None:
        await self._pages.aclose()

    async def replay(self, dead_letters: Sequence[DeadLetter]) -> None:
        api = await self._get_api()
        await self._replay_stream.ensure(api, self._replica_count)
        # No two dead letters share this deduplication ID, so a duplicate is always a retry of this replay,
        # also if the earlier record has been acked and removed. A corrected payload is no such retry.
        await gather_or_cancel(
            self._replay_stream.append(
                api,
                record.encode(dead_letter),
                f"{dead_letter.id}-{dead_letter.dead_lettered_at}-{crc32(dead_letter.message.payload)}",
            )
            for dead_letter in dead_letters
        )
        notify_consumers(api, self._storage_id)
        await self.delete(dead_letters)

    async def delete(self, dead_letters: Sequence[DeadLetter]) -> None:
        api = await self._get_api()
        await gather_or_cancel(
            self._stream.delete_messages(api, self._sequences_by_id[dead_letter.id])
            for dead_letter in dead_letters
        )

    async def _read_pages(self, ids: Sequence[str]) -> AsyncGenerator[list[DeadLetter]]:
        api = await self._get_api()
        if (info := await self._stream.get_info(api)) is None:
            return
        self._replica_count = Stream.from_info(info).replica_count
        pages = self._read_by_id(api, ids) if ids else self._read_all(info["state"]["last_seq"])
        async with aclosing(pages):
            async for page in pages:
                self._sequences_by_id.clear()
                yield [await self._load_dead_letter(api, first_chunk) for first_chunk in page]

    async def _load_dead_letter(self, api: JetStreamApi, first_chunk: StoredMessage) -> DeadLetter:
        dead_letter_id = str(first_chunk.sequence)
        # The first chunk is deleted first, so that no reader finds a record with missing chunks.
        sequences = self._sequences_by_id[dead_letter_id] = [first_chunk.sequence]
        try:
            sequences += parse_chunk_sequences(first_chunk.headers)
            data = await self._stream.assemble_record(api, first_chunk.data, sequences[1:])
            return record.decode(data, dead_letter_id)
        except record.CorruptRecordError as error:
            # A malformed header can list another dead letter's sequence, which `delete` must not remove.
            sequences[1:] = [
                sequence
                for sequence in sequences[1:]
                if await self._stream.get_chunk(api, sequence) is not None
            ]
            return record.CorruptDeadLetter(dead_letter_id, error)

    async def _read_by_id(self, api: JetStreamApi, ids: Sequence[str]) -> AsyncGenerator[list[StoredMessage]]:
        for sequence in sorted(set(map(int, filter(SEQUENCE_PATTERN.fullmatch, ids)))):
            message = await api.get_message(self._stream.name, sequence)
            if message is not None and message.subject == self._stream.record_subject:
                yield [message]

    async def _read_all(self, last_sequence: int) -> AsyncGenerator[list[StoredMessage]]:
        config = {"filter_subject": self._stream.record_subject}
        async with aclosing(read_pages(self._get_api, self._stream.name, config, last_sequence)) as pages:
            async for messages in pages:
                if page := [message for message in messages if message.sequence <= last_sequence]:
                    yield page
