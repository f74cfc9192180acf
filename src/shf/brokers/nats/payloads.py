"""Drops the payloads of pending messages, and reads them from their stream again."""

import asyncio
from contextlib import nullcontext

from shf.brokers import record
from shf.brokers.errors import BrokerConnectionError
from shf.brokers.nats.api import ApiError, JetStreamApi
from shf.brokers.nats.connection import PermissionDeniedError
from shf.brokers.nats.delivery import Delivery
from shf.brokers.nats.record_stream import ChunkedRecordStream
from shf.brokers.nats.session import ConsumerSession
from shf.core.models import HeaderPairs

# The server disconnects a client that has more than 64 MiB of unread responses.
LARGE_PAYLOAD_BYTES = 64 * 1024
MAX_CONCURRENT_LARGE_READS = 4
_UNUSED_SEQUENCE = 2**62


class StreamPayloadReader:
    def __init__(self, replay_stream: ChunkedRecordStream) -> None:
        self._replay_stream = replay_stream
        self._readable_sessions: set[ConsumerSession] = set()
        self._large_reads = asyncio.Semaphore(MAX_CONCURRENT_LARGE_READS)

    async def check_permission(self, api: JetStreamApi, session: ConsumerSession) -> None:
        """Check whether this account may read the stream of `session`, before any payload is dropped."""
        try:
            # Not `get_message`, which would skip the request for an empty stream.
            await api.call_if_exists(f"STREAM.MSG.GET.{session.stream.name}", {"seq": _UNUSED_SEQUENCE})
        except PermissionDeniedError, ApiError:
            self._readable_sessions.discard(session)
        else:
            self._readable_sessions.add(session)

    def unload(self, delivery: Delivery) -> bool:
        if not delivery.is_unloaded:
            if delivery.session not in self._readable_sessions:
                return False
            delivery.unloaded_bytes = len(delivery.payload)
            delivery.payload, delivery.headers, delivery.is_unloaded = b"", (), True
        return True

    async def reload(self, api: JetStreamApi, delivery: Delivery) -> bool:
        """Return False if the stream no longer has `delivery`. Raises PermissionDeniedError, among others."""
        session = delivery.session
        if session not in self._readable_sessions:
            raise PermissionDeniedError(
                f"NATS permissions: this account may not read messages of {session.stream.name}"
            )
        try:
            async with self._large_reads if delivery.unloaded_bytes > LARGE_PAYLOAD_BYTES else nullcontext():
                message = await api.get_message(session.stream.name, delivery.stream_sequence)
                # A recreated stream reuses sequences.
                if message is None or message.timestamp != delivery.stream_timestamp:
                    return False
                return await self._restore_content(api, delivery, message.headers, message.data)
        except PermissionDeniedError:
            self._readable_sessions.discard(session)
            raise

    async def reload_by_redelivery(self, api: JetStreamApi, delivery: Delivery) -> bool:
        """Like `reload`, without the read permission. Only for a leader, as no other process may fetch."""
        if api.connection.close_error is not None:
            raise BrokerConnectionError(str(api.connection.close_error))
        content = await delivery.session.request_redelivery(delivery)
        return content is not None and await self._restore_content(api, delivery, *content)

    async def _restore_content(
        self, api: JetStreamApi, delivery: Delivery, headers: HeaderPairs, data: bytes
    ) -> bool:
        if delivery.session.origin == "replay":
            try:
                record.restore_original_message(
                    delivery, await self._replay_stream.assemble_record(api, data, delivery.chunk_sequences)
                )
            except record.CorruptRecordError:
                return False
        else:
            delivery.headers, delivery.payload = headers, data
        delivery.is_unloaded = False
        return True
