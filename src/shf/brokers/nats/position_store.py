"""Stores sequences of the source stream that must outlive the consumer or the process."""

import json
from contextlib import suppress
from typing import Literal

from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.connection import PermissionDeniedError
from shf.brokers.nats.internal_streams import KeyValueStream, StreamKind
from shf.brokers.nats.stream import Stream

FORMAT = 1


class PositionStore:
    def __init__(self, storage_id: str, key: Literal["ack-floor", "losses"]) -> None:
        self._stream = KeyValueStream(StreamKind.POSITION, storage_id)
        self._key = key
        self._saved_value = b""

    async def load(self, api: JetStreamApi, source: Stream) -> int | None:
        """Return the saved sequence: 0 if `source` has been recreated since, and None if there is none."""
        with suppress(PermissionDeniedError, ValueError, KeyError, TypeError):
            if message := await self._stream.get(api, self._key):
                fields = json.loads(message.data)
                if fields["format"] == FORMAT and fields["stream"] == source.name:
                    return int(fields["sequence"]) if fields["created"] == source.created else 0
        return None

    async def save(self, api: JetStreamApi, source: Stream, sequence: int) -> None:
        fields = {"format": FORMAT, "stream": source.name, "created": source.created, "sequence": sequence}
        value = json.dumps(fields).encode()
        if value != self._saved_value:
            if not self._stream.is_ready:
                await self._stream.ensure(api, source.replica_count)
            await self._stream.put(api, self._key, value)
            self._saved_value = value
