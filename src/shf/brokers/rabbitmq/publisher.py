"""Publishes with publisher confirms, on a dedicated channel."""

import asyncio
import re
import secrets
from collections.abc import Sequence
from time import monotonic

from pamqp.header import ContentHeader

from shf.brokers.errors import BrokerError, MessageTooLargeError
from shf.brokers.rabbitmq.codec import OutgoingMessage
from shf.brokers.rabbitmq.connection import Channel, Connection
from shf.brokers.rabbitmq.errors import ConfirmTimeoutError, translate_errors
from shf.brokers.reconnect import LazyConnection
from shf.core.concurrency import AsyncResource, gather_or_cancel, race

PERSISTENT_DELIVERY_MODE = 2
FRAME_OVERHEAD_BYTES = 8
CONFIRM_TIMEOUT = 10.0
# If waiting for the connection takes at least this many seconds, RabbitMQ had blocked it.
BLOCKED_CONNECTION_THRESHOLD = 0.1

_SIZE_LIMIT_PATTERN = re.compile(r"larger than (?:configured )?max size (\d+)")


class Publisher(AsyncResource):
    """Opens its channel on first use, and again after an error."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._channel = LazyConnection(
            lambda: connection.open_channel(publisher_confirms=True), lambda channel: channel.is_open
        )
        self._max_message_size: int | None = None

    async def publish(
        self, routing_key: str, messages: Sequence[OutgoingMessage], exchange: str = ""
    ) -> None:
        """Return once a queue has stored all `messages`, in order. Raises NotFoundError if unroutable."""
        channel = await self._channel.get()
        frame_max = channel.raw.connection.connection_tune.frame_max
        messages = [message.pack_headers(frame_max) for message in messages]
        for message in messages:
            message.properties.delivery_mode = PERSISTENT_DELIVERY_MODE
            # aiormq identifies a returned message by its ID, so concurrent publishes must not share one.
            message.properties.message_id = message.properties.message_id or secrets.token_hex(8)
        self._validate_sizes(messages, frame_max)
        publishing = gather_or_cancel(
            _publish_message(channel, exchange, routing_key, message) for message in messages
        )
        try:
            await race([publishing, _raise_on_confirm_timeout(channel, routing_key)])
        except ConfirmTimeoutError as error:
            # One queue without a leader blocks the whole channel, and even closing it can hang.
            if channel.error is None:
                channel.mark_unusable(error)
                await gather_or_cancel([channel.close(), self._connection.disconnect_if_unresponsive()])
            raise
        except BrokerError as error:
            # Only this error reports the limit. It fails every pending publish of the channel, of any size.
            if match := _SIZE_LIMIT_PATTERN.search(f"{error} {channel.error}"):
                self._max_message_size = int(match[1])
                self._validate_sizes(messages, frame_max)
            raise

    async def aclose(self) -> None:
        if self._channel.current is not None:
            await self._channel.current.close()

    def _validate_sizes(self, messages: Sequence[OutgoingMessage], frame_max: int) -> None:
        for message in messages:
            size, max_size = len(message.body), self._max_message_size
            if max_size is not None and size > max_size:
                raise MessageTooLargeError(
                    f"a message of {size} bytes exceeds RabbitMQ's max_message_size of {max_size}"
                )
            # For an oversized frame, RabbitMQ would close the whole connection.
            frame_size = len(ContentHeader(0, size, message.properties).marshal()) + FRAME_OVERHEAD_BYTES
            if 0 < frame_max < frame_size:
                raise MessageTooLargeError(
                    f"a header frame of {frame_size} bytes exceeds RabbitMQ's frame_max of {frame_max}"
                )


async def _raise_on_confirm_timeout(channel: Channel, routing_key: str) -> None:
    """Restart the timeout if the connection was blocked: RabbitMQ stores unread messages afterwards."""
    while True:
        await asyncio.sleep(CONFIRM_TIMEOUT)
        started_at = monotonic()
        await channel.raw.connection.ready()
        if monotonic() - started_at < BLOCKED_CONNECTION_THRESHOLD:
            raise ConfirmTimeoutError(
                f"RabbitMQ did not confirm a message for {routing_key} within {CONFIRM_TIMEOUT:g}s"
            )


async def _publish_message(
    channel: Channel, exchange: str, routing_key: str, message: OutgoingMessage
) -> None:
    with translate_errors():
        await channel.raw.basic_publish(
            message.body,
            exchange=exchange,
            routing_key=routing_key,
            properties=message.properties,
            mandatory=True,
            wait=False,
        )
