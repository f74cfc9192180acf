"""Keeps an old server from evicting messages from a full stream that must reject new ones.

nats-server 2.9 and early 2.10 compare a message with `max_bytes` without its subject and storage overhead.
They accept one that almost fits, and then delete the oldest message, in spite of `discard: new`.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from shf.brokers.nats.api import STREAM_FULL_TEXT, ApiError, JetStreamApi

# An upper bound for the subject, the headers and the storage overhead of one internal message.
MESSAGE_OVERHEAD_BYTES = 320


class CapacityGuard:
    """Counts the concurrent writes of this process. Those of another process can still cause an eviction."""

    def __init__(self, stream_name: str) -> None:
        self._stream_name = stream_name
        self._in_flight_bytes = 0
        self.has_max_bytes = False

    @asynccontextmanager
    async def reserve(
        self, api: JetStreamApi, data_bytes: int, message_count: int = 1
    ) -> AsyncIterator[None]:
        """Enclose a write. Raises the ApiError of a newer server if the write may not fit."""
        size = data_bytes + message_count * MESSAGE_OVERHEAD_BYTES
        self._in_flight_bytes += size
        needed_bytes = self._in_flight_bytes
        try:
            if self.has_max_bytes and api.connection.client.server_version < (2, 11):
                info = await api.get_stream_info(self._stream_name)
                if info and 0 < info["config"]["max_bytes"] < info["state"]["bytes"] + needed_bytes:
                    raise ApiError(f"JetStream: {STREAM_FULL_TEXT}")
            yield
        finally:
            self._in_flight_bytes -= size
