"""Takes deliveries out of a connection's incoming bytes, and passes every other frame on to aiormq.

aiormq passes each frame through a lock and a queue, and starts a task for each delivery, which together
cost more than the HTTP request. It also drops a delivery that arrives after its consumer was canceled,
which a later ack with `multiple` would acknowledge.
"""

import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import cast

import aiormq
from aiormq.abc import DeliveredMessage
from pamqp import constants, frame
from pamqp.commands import Basic
from pamqp.header import ContentHeader
from pamqp.heartbeat import Heartbeat

type DeliveryCallback = Callable[[DeliveredMessage], None]

_FRAME_HEADER = struct.Struct(">BHI")
_DELIVER_METHOD_ID = Basic.Deliver.index.to_bytes(4)


@dataclass(slots=True)
class _PartialDelivery:
    channel: aiormq.Channel
    callback: DeliveryCallback
    method_frame: bytes
    header: ContentHeader | None = None
    chunks: list[bytes] = field(default_factory=list)
    missing_bytes: int = 0


class DeliveryFilter:
    def __init__(self, forward: Callable[[bytes], None]) -> None:
        self._forward = forward
        self._targets: dict[int, tuple[aiormq.Channel, DeliveryCallback]] = {}
        self._partial_deliveries: dict[int, _PartialDelivery] = {}
        """By channel number, like the targets."""
        self._remainder = b""

    def set_callback(self, channel: aiormq.Channel, callback: DeliveryCallback) -> None:
        """Pass every delivery of `channel` to `callback`, until the channel closes."""
        if self._get_channel(channel.number) is not channel:
            channel.closing.add_done_callback(lambda _: self._remove_target(channel))
        self._targets[channel.number] = channel, callback

    def feed_data(self, data: bytes) -> None:
        data, start, other_frames = self._remainder + data, 0, []
        while len(data) - start >= _FRAME_HEADER.size:
            frame_type, channel_number, size = _FRAME_HEADER.unpack_from(data, start)
            end = start + _FRAME_HEADER.size + size + 1
            if end > len(data):
                break
            raw_frame, start = data[start:end], end
            if (partial := self._partial_deliveries.get(channel_number)) is not None:
                other_frames += self._add_content(channel_number, partial, raw_frame)
            elif not (
                frame_type == constants.FRAME_METHOD and self._start_delivery(channel_number, raw_frame)
            ):
                other_frames.append(raw_frame)
        self._remainder = data[start:]
        # aiormq takes a connection on which it receives no frame for dead.
        self._forward(b"".join(other_frames) or Heartbeat.value)

    def _get_channel(self, number: int) -> aiormq.Channel | None:
        return self._targets[number][0] if number in self._targets else None

    def _remove_target(self, channel: aiormq.Channel) -> None:
        if self._get_channel(channel.number) is channel:
            del self._targets[channel.number]

    def _start_delivery(self, channel_number: int, raw_frame: bytes) -> bool:
        """Return False if `raw_frame` is another method, or its channel has no callback."""
        target = self._targets.get(channel_number)
        if target is None or not raw_frame.startswith(_DELIVER_METHOD_ID, _FRAME_HEADER.size):
            return False
        self._partial_deliveries[channel_number] = _PartialDelivery(*target, raw_frame)
        return True

    def _add_content(self, channel_number: int, partial: _PartialDelivery, raw_frame: bytes) -> list[bytes]:
        """Return the frames that aiormq must handle: those of a delivery with a malformed header."""
        if partial.header is None:
            with suppress(Exception):
                partial.header = cast(ContentHeader, frame.unmarshal(raw_frame)[2])
                partial.missing_bytes = partial.header.body_size
            if partial.header is None:
                del self._partial_deliveries[channel_number]
                return [partial.method_frame, raw_frame]
        else:
            partial.chunks.append(chunk := raw_frame[_FRAME_HEADER.size : -1])
            partial.missing_bytes -= len(chunk)
        if partial.missing_bytes <= 0:
            del self._partial_deliveries[channel_number]
            method = cast(Basic.Deliver, frame.unmarshal(partial.method_frame)[2])
            delivery = DeliveredMessage(method, partial.header, b"".join(partial.chunks), partial.channel)
            try:
                partial.callback(delivery)
            except Exception as error:  # It would close the connection of all subscriptions.
                context = {"message": "a delivery callback failed", "exception": error}
                partial.channel.loop.call_exception_handler(context)
        return []
