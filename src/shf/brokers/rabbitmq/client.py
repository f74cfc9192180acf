"""Every override and use of the private parts of aiormq and pamqp.

Both libraries are pinned, and tests/integration/rabbitmq/test_client.py fails when one of these parts
changes.
"""

from typing import Any

import aiormq
from aiormq.abc import ChannelFrame
from pamqp import commands
from pamqp import decode as pamqp_decode
from pamqp.base import Frame

from shf.brokers.rabbitmq.delivery_filter import DeliveryFilter
from shf.core.encoding import decode

DEFAULT_CHANNEL_MAX = 2047
MAX_HEADER_DEPTH = 32
_LENGTH_PREFIXED_TYPES = {b"A", b"F", b"S", b"x"}
_MAX_FIXED_VALUE_BYTES = 9


class Client(aiormq.Connection):
    # Unbounded, because a full buffer drops the response to Channel.Close. The prefetch limits its size.
    FRAME_BUFFER_SIZE = 0
    # A connection is dead after two heartbeat timeouts without a frame, as it is for RabbitMQ.
    HEARTBEAT_GRACE_MULTIPLIER = 2

    delivery_filter: DeliveryFilter

    async def _rpc(  # type: ignore[override]
        self, request: Frame, writer: Any, frame_receiver: Any, wait_response: bool = True
    ) -> Any:
        """Install `delivery_filter`. Raise the reason for a refused vhost, which aiormq discards."""
        if not isinstance(request, commands.Connection.Open):
            return await aiormq.Connection._rpc(request, writer, frame_receiver, wait_response)
        # The server waits for this request, so no frame is partly read.
        self.delivery_filter = DeliveryFilter(frame_receiver.reader.feed_data)
        frame_receiver.reader.feed_data = self.delivery_filter.feed_data
        await aiormq.Connection._rpc(request, writer, frame_receiver, wait_response=False)
        *_, response = await frame_receiver.get_frame()
        if isinstance(response, commands.Connection.Close):
            raise aiormq.ConnectionClosed(response.reply_code, response.reply_text)
        return response

    def find_low_channel_number(self) -> int | None:
        """Return an unused number below half of `channel_max` that `channel` can take without waiting."""
        # Unless `connected` is set, `channel` waits, and another caller could take the number.
        if not self.connected.is_set():
            return None
        # aiormq picks the highest number in use plus one, which overlapping channels would push beyond
        # channel_max. RabbitMQ then closes the connection.
        numbers = range(1, (self.connection_tune.channel_max or DEFAULT_CHANNEL_MAX) // 2)
        return next((number for number in numbers if number not in self.channels), None)


def write_frames(channel: aiormq.Channel, frames: list[Frame]) -> None:
    """Queue `frames` as one socket write, without waiting for it."""
    channel.write_queue.put_nowait(ChannelFrame.marshall(channel.number, frames))


def patch_pamqp() -> None:
    """Make pamqp accept every name and decode every message that RabbitMQ accepts.

    Unpatched, it rejects most characters in queue and exchange names. Its decoder raises on text that is
    not UTF-8, on a timestamp in microseconds and on deeply nested headers. aiormq then rejects the message
    without requeue, so the replacement decoders must never raise.
    """
    for method in commands.INDEX_MAPPING.values():
        method.validate = lambda _: None  # type: ignore[attr-defined]
    pamqp_decode.METHODS.update(
        shortstr=_decode_short_string, table=_decode_table, timestamp=_decode_timestamp
    )
    pamqp_decode.TABLE_MAPPING.update({b"T": _decode_timestamp})


def _decode_short_string(data: bytes) -> tuple[int, str]:
    end = 1 + int.from_bytes(data[:1])
    return end, decode(data[1:end])


def _decode_timestamp(data: bytes) -> tuple[int, int]:
    return 8, int.from_bytes(data[:8])


def _decode_table(data: bytes) -> tuple[int, dict[str, Any]]:
    end = 4 + int.from_bytes(data[:4])
    return end, _decode_fields(data[4:end], 0)


def _decode_fields(data: bytes, depth: int) -> dict[str, Any]:
    offset, fields = 0, {}
    while offset < len(data):
        name_size, name = _decode_short_string(data[offset : offset + 256])
        offset, fields[name] = _decode_value(data, offset + name_size, depth)
    return fields


def _decode_items(data: bytes, depth: int) -> list[Any]:
    offset, items = 0, []
    while offset < len(data):
        offset, item = _decode_value(data, offset, depth)
        items.append(item)
    return items


def _decode_value(data: bytes, start: int, depth: int) -> tuple[int, Any]:
    """Return the end offset and the value, which is None if it is malformed or nested too deeply."""
    type_code = data[start : start + 1]
    end = start + _MAX_FIXED_VALUE_BYTES
    if type_code in _LENGTH_PREFIXED_TYPES:
        end = start + 5 + int.from_bytes(data[start + 1 : start + 5])
    if type_code in (b"A", b"F"):
        decode_nested = _decode_items if type_code == b"A" else _decode_fields
        return end, decode_nested(data[start + 5 : end], depth + 1) if depth < MAX_HEADER_DEPTH else None
    try:
        size, value = pamqp_decode.embedded_value(data[start:end])
    except ValueError:
        return len(data), None  # Its length is unknown, so skip the rest of the table or array.
    return start + size, value
