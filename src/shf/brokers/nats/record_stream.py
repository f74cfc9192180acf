"""Streams of records that may be larger than one message: the dead letters and the replays."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal, override

from shf.brokers.errors import BrokerError, NonRetryableBrokerError
from shf.brokers.nats.api import ApiError, JetStreamApi
from shf.brokers.nats.capacity import CapacityGuard
from shf.brokers.nats.codec import MESSAGE_ID_HEADER, encode_headers
from shf.brokers.nats.connection import NoRespondersError
from shf.brokers.nats.internal_streams import InternalStream, StreamKind
from shf.brokers.nats.stream import Stream
from shf.brokers.record import CorruptRecordError
from shf.config import SubscriptionConfig
from shf.core.models import HeaderPairs

CHUNK_SEQUENCES_HEADER = "Shf-Parts"
MAX_CHUNK_BYTES = 2**20
RESERVED_HEADER_BYTES = 4096
MAX_FIXED_HEADER_BYTES = 128
MAX_SEQUENCE_BYTES = 19
SEQUENCE_PATTERN = re.compile("[1-9][0-9]{0,17}")


def parse_chunk_sequences(headers: HeaderPairs) -> list[int]:
    """Return the sequences of the continuation chunks that a record's first chunk lists in `headers`."""
    values = [value for name, value in headers if name == CHUNK_SEQUENCES_HEADER]
    sequences = [sequence for value in values for sequence in value.split(",")]
    if not all(map(SEQUENCE_PATTERN.fullmatch, sequences)):
        raise CorruptRecordError(f"a record's {CHUNK_SEQUENCES_HEADER} header was not written by shf")
    return list(map(int, sequences))


class ChunkedRecordStream(InternalStream):
    """A record's first chunk is published last, to `record_subject`, and lists its other chunks."""

    def __init__(
        self, kind: Literal[StreamKind.DEAD_LETTERS, StreamKind.REPLAYS], subscription: SubscriptionConfig
    ) -> None:
        super().__init__(kind, subscription.storage_id)
        self._retention = "workqueue" if kind is StreamKind.REPLAYS else "limits"
        self._max_bytes = subscription.dead_letter.max_bytes
        self.record_subject = f"{self._base_subject}.record"
        self._chunk_subject = f"{self._base_subject}.part"
        self._capacity = CapacityGuard(self.name)

    @property
    @override
    def sample_subjects(self) -> list[str]:
        return [self.record_subject, self._chunk_subject]

    async def ensure(self, api: JetStreamApi, replica_count: int) -> Stream:
        info = await self.get_info(api) or await self._create(
            api, f"{self._base_subject}.*", replica_count, self._max_bytes, {"retention": self._retention}
        )
        stream = Stream.from_info(info)
        if stream.should_resize(self._max_bytes):
            await self.update_config(api, stream.config | {"max_bytes": self._max_bytes})
        self._capacity.has_max_bytes = bool(self._max_bytes) or stream.config["max_bytes"] > 0
        return stream

    async def append(self, api: JetStreamApi, record: bytes, deduplication_id: str) -> int | None:
        """Store `record` and return None, unless `deduplication_id` was used in the last two minutes.

        In that case store nothing, and return the sequence of the earlier record. The server remembers
        the ID even if that record has been deleted.
        """
        max_payload = api.connection.client.max_payload
        chunk_bytes = min(MAX_CHUNK_BYTES, max_payload - min(RESERVED_HEADER_BYTES, max_payload // 2))
        # Under a small max_payload, the list of chunks needs more than the reserved bytes.
        header_bytes = MAX_FIXED_HEADER_BYTES + len(record) // chunk_bytes * MAX_SEQUENCE_BYTES
        first_chunk_bytes = max(0, min(chunk_bytes, max_payload - header_bytes))
        offsets = range(first_chunk_bytes, len(record), chunk_bytes)
        chunks = (record[offset : offset + chunk_bytes] for offset in offsets)
        async with self._capacity.reserve(api, len(record), 1 + len(offsets)):
            return await self._publish(api, record[:first_chunk_bytes], chunks, deduplication_id)

    async def assemble_record(
        self, api: JetStreamApi, first_chunk: bytes, chunk_sequences: Sequence[int]
    ) -> bytes:
        chunks = [first_chunk]
        for sequence in chunk_sequences:
            if (chunk := await self.get_chunk(api, sequence)) is None:
                raise CorruptRecordError(f"chunk {sequence} of a record in {self.name} is missing")
            chunks.append(chunk)
        return b"".join(chunks)

    async def get_chunk(self, api: JetStreamApi, sequence: int) -> bytes | None:
        """Return None if `sequence` is missing or is not a continuation chunk."""
        message = await api.get_message(self.name, sequence)
        return message.data if message is not None and message.subject == self._chunk_subject else None

    async def has_message(self, api: JetStreamApi, sequence: int) -> bool:
        return await api.get_message(self.name, sequence) is not None

    async def delete_messages(self, api: JetStreamApi, sequences: Sequence[int]) -> None:
        """Delete `sequences` in order, and ignore those that do not exist."""
        for sequence in sequences:
            try:
                await api.delete_message(self.name, sequence)
            except ApiError:
                # The error for a missing message differs between server versions.
                if await self.has_message(api, sequence):
                    raise

    async def _publish(
        self, api: JetStreamApi, first_chunk: bytes, chunks: Iterable[bytes], deduplication_id: str
    ) -> int | None:
        chunk_sequences: list[int] = []
        try:
            for chunk in chunks:
                publish_ack = await api.publish(self._chunk_subject, chunk)
                chunk_sequences.append(publish_ack["seq"])
            headers = [(MESSAGE_ID_HEADER, deduplication_id)]
            if chunk_sequences:
                headers.append((CHUNK_SEQUENCES_HEADER, ",".join(map(str, chunk_sequences))))
            publish_ack = await api.publish(self.record_subject, first_chunk, encode_headers(headers))
        except ApiError, NonRetryableBrokerError, NoRespondersError:
            # Only after a definite rejection: after a timeout, the record may exist and need its chunks.
            await self._delete_orphaned_chunks(api, chunk_sequences)
            raise
        if not publish_ack.get("duplicate"):
            return None
        await self._delete_orphaned_chunks(api, chunk_sequences)
        return int(publish_ack["seq"])

    async def _delete_orphaned_chunks(self, api: JetStreamApi, chunk_sequences: Sequence[int]) -> None:
        with suppress(BrokerError):
            await self.delete_messages(api, chunk_sequences)
