"""The unacked messages of one channel, from their arrival until they are acked or requeued."""

import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from aiormq.abc import DeliveredMessage
from pamqp.commands import Basic

from shf.brokers.buffers import ACK_LINGER, BatchWriter
from shf.brokers.errors import BrokerError
from shf.brokers.rabbitmq.codec import RabbitMQMessage
from shf.brokers.rabbitmq.connection import Channel
from shf.brokers.rabbitmq.deduplicator import get_fingerprint
from shf.brokers.rabbitmq.errors import ChannelClosedError
from shf.core.concurrency import gather_or_cancel, race

# A channel passes acks to a quorum queue asynchronously, and loses them if it closes before that.
ACK_PROPAGATION_DELAY = 0.25
# Under load, or while the queue elects a leader, that takes longer. The window also covers the time that it
# takes to detect an unresponsive node.
RECENT_ACK_WINDOW = 40.0
MAX_RECENT_ACK_COUNT = 4096


class ConsumerChannel:
    def __init__(
        self,
        channel: Channel,
        on_delivery: Callable[[ConsumerChannel, DeliveredMessage], None],
        on_end: Callable[[ConsumerChannel, BrokerError], None],
    ) -> None:
        self.channel = channel
        self.unacked: dict[int, str | None] = {}
        """The consumer tag of each delivery tag, oldest first."""
        self.unconfirmed: list[RabbitMQMessage] = []
        """Messages that the caller has acked, but whose ack RabbitMQ may not have read yet."""
        self.last_tag = 0
        self.last_ack_at = 0.0
        self.ack_count = 0
        """The acks sent since the owner last reset it."""
        self.round_trip_time = math.inf
        """The shortest that an ack has taken, in seconds."""
        self._on_delivery = on_delivery
        self._on_end = on_end
        self._acks: BatchWriter[int] = BatchWriter(ACK_LINGER)
        self._prefetch = 1
        self._recent_acks: deque[tuple[float, int]] = deque(maxlen=MAX_RECENT_ACK_COUNT)
        self._ended_at: float | None = None

    @property
    def is_drained(self) -> bool:
        """Whether closing the channel would requeue no message and lose no ack."""
        return (
            not (self.unacked or self.unconfirmed) and monotonic() - self.last_ack_at > ACK_PROPAGATION_DELAY
        )

    def get_recent_acks(self) -> list[int]:
        """Return the fingerprints of the messages that were acked shortly before the channel ended."""
        start_time = (self._ended_at or monotonic()) - RECENT_ACK_WINDOW
        return [fingerprint for acked_at, fingerprint in self._recent_acks if acked_at > start_time]

    async def consume(self, queue: str, prefetch: int) -> str:
        """Start a consumer, and return its tag."""
        self._prefetch = prefetch
        return await self.channel.consume(queue, prefetch, self._handle_delivery)

    def ack(self, message: RabbitMQMessage) -> None:
        self.unconfirmed.append(message)
        self._acks.put(message.delivery_tag)

    def requeue(self, delivery_tag: int) -> None:
        del self.unacked[delivery_tag]
        self.channel.write([Basic.Nack(delivery_tag, requeue=True)])

    async def flush(self) -> None:
        """Wait until RabbitMQ has read every ack so far, or the channel has ended."""
        await race([self._acks.flush(), self.channel.ended.wait()])

    async def synchronize(self) -> None:
        """Wait for the deliveries that are in transit. Never raises."""
        with suppress(BrokerError):
            await self._await_round_trip()

    async def run(self) -> None:
        """Send acks until the channel has ended, and then close it."""
        end_error: BrokerError = ChannelClosedError()
        try:
            await gather_or_cancel([self.channel.raise_on_end(), self._acks.run(self._send_acks)])
        except BrokerError as error:
            end_error = error
        finally:
            self._ended_at = monotonic()
            self.channel.mark_unusable(end_error)
            self._on_end(self, end_error)
            await self.channel.close()

    def _handle_delivery(self, delivery: DeliveredMessage) -> None:
        self.last_tag = delivery.delivery_tag or 0
        self.unacked[self.last_tag] = delivery.consumer_tag
        self._on_delivery(self, delivery)

    async def _send_acks(self, tags: list[int]) -> None:
        """Ack all `tags` below the oldest unacked tag with one frame, and the others individually."""
        for tag in tags:
            del self.unacked[tag]
        oldest_unacked_tag = next(iter(self.unacked), self.last_tag + 1)
        cumulative_tag = max((tag for tag in tags if tag < oldest_unacked_tag), default=0)
        frames = [Basic.Ack(cumulative_tag, multiple=True)] if cumulative_tag else []
        self.channel.write(frames + [Basic.Ack(tag) for tag in tags if tag > oldest_unacked_tag])
        self.last_ack_at = monotonic()
        self.ack_count += len(tags)
        await self._await_round_trip()  # acks have no response
        self.round_trip_time = min(self.round_trip_time, monotonic() - self.last_ack_at)
        self._recent_acks += [
            (self.last_ack_at, get_fingerprint(message))
            for message in self.unconfirmed[: len(tags)]
            if message.message_id
        ]
        del self.unconfirmed[: len(tags)]

    async def _await_round_trip(self) -> None:
        """Make a no-op call. A channel processes frames in order, so all earlier ones are then done."""
        await self.channel.call(self.channel.raw.basic_qos(prefetch_count=self._prefetch))
