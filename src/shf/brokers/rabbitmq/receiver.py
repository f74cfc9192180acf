"""Receives from the source queue, with a prefetch count that follows the caller's demand."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from aiormq.abc import DeliveredMessage

from shf.brokers.buffers import PREFETCH_WINDOW
from shf.brokers.errors import BrokerError
from shf.brokers.rabbitmq.connection import Channel, Connection
from shf.brokers.rabbitmq.consumer_channel import ACK_PROPAGATION_DELAY, ConsumerChannel
from shf.brokers.rabbitmq.errors import ChannelClosedError
from shf.brokers.rabbitmq.prefetch import get_lookahead_prefetch, get_steady_prefetch
from shf.config import SubscriptionConfig
from shf.core.concurrency import TaskSet, race, wait_for_event

# For each ack, RabbitMQ scans the older unacked messages of its channel: 12,000 of them make acks 20
# times slower. So once a channel holds this many, the next consumer starts on a new channel.
CHANNEL_ROTATION_THRESHOLD = 256
MAX_CHANNEL_COUNT = 48
# The consumer is replaced once held messages leave demand unmet by this fraction of the steady prefetch.
MAX_SHORTAGE_FRACTION = 1 / 8


class Receiver:
    """An AMQP consumer's prefetch count is fixed, so changing it means replacing the consumer.

    The old consumer's messages stay unacked, and do not count against the new prefetch. If one channel
    ends, all do.
    """

    def __init__(
        self,
        connection: Connection,
        channel: Channel,
        subscription: SubscriptionConfig,
        tasks: TaskSet,
        on_delivery: Callable[[ConsumerChannel, DeliveredMessage], None],
        get_demand: Callable[[], int],
    ) -> None:
        """Start the receiver in `tasks`. After `mark_unusable`, its tasks close the channels and finish.

        `get_demand` returns the number of messages that the caller is waiting for.
        """
        self.ended = asyncio.Event()
        self.error: BrokerError | None = None
        self._connection = connection
        self._subscription = subscription
        self._on_delivery = on_delivery
        self._get_demand = get_demand
        self._tasks = tasks
        self.channels: list[ConsumerChannel] = []
        self._current_channel = self._add_channel(channel)
        self._consumer_tag: str | None = None
        self._prefetch = self._steady_prefetch = 1
        self._is_lookahead = False
        self._replace_lock = asyncio.Lock()
        self._demand_changed = asyncio.Event()
        self._lookahead_needed = asyncio.Event()
        self._arrival_count = self._arrival_bytes = 0
        self._peak_demand = 0
        """Since the last adjustment: at a low message rate, each wait ends before the loop can see it."""
        self._stale_tag = 0
        """Messages of the current channel up to this tag arrived before the last adjustment."""
        tasks.spawn(self._run(), name=f"{subscription.name}: prefetch")

    @property
    def is_open(self) -> bool:
        return self.error is None and all(channel.channel.is_open for channel in self.channels)

    def notify_demand(self) -> None:
        self._demand_changed.set()
        demand = self._get_demand()
        self._peak_demand = max(self._peak_demand, demand)
        if demand > self._steady_prefetch and self._is_stalled():
            self._lookahead_needed.set()

    async def flush(self) -> None:
        """Wait until RabbitMQ has read every ack so far, or the receiver has ended."""
        for channel in self.channels.copy():
            await channel.flush()

    async def synchronize(self) -> None:
        """Wait for the deliveries that are in transit. Never raises."""
        await self._current_channel.synchronize()

    async def pause(self) -> None:
        """Stop deliveries until the caller has demand again. Never raises."""
        with suppress(BrokerError):
            await self._cancel_consumer()

    def mark_unusable(self, error: BrokerError) -> None:
        self.error = self.error or error
        self.ended.set()
        for channel in self.channels:
            channel.channel.mark_unusable(error)

    async def wait_for_ack_propagation(self) -> None:
        """Wait until `mark_unusable` would lose none of the acks that were sent."""
        if self.is_open:
            await asyncio.sleep(self._get_last_ack_time() + ACK_PROPAGATION_DELAY - monotonic())

    # Channels

    def _add_channel(self, channel: Channel) -> ConsumerChannel:
        consumer_channel = ConsumerChannel(channel, self._handle_delivery, self._on_channel_end)
        self.channels.append(consumer_channel)
        self._tasks.spawn(consumer_channel.run(), name=f"{self._subscription.name}: acks")
        return consumer_channel

    def _on_channel_end(self, channel: ConsumerChannel, error: BrokerError) -> None:
        if channel in self.channels:
            self.mark_unusable(error)

    def _handle_delivery(self, channel: ConsumerChannel, delivery: DeliveredMessage) -> None:
        self._arrival_count += 1
        self._arrival_bytes += len(delivery.body)
        self._on_delivery(channel, delivery)

    def _close_drained_channels(self) -> None:
        for channel in self.channels.copy():
            if channel is not self._current_channel and channel.is_drained:
                self.channels.remove(channel)
                channel.channel.mark_unusable(ChannelClosedError())

    def _get_last_ack_time(self) -> float:
        return max(channel.last_ack_at for channel in self.channels)

    def _get_round_trip_time(self) -> float:
        """Return 0 until an ack has been confirmed."""
        seconds = min(channel.round_trip_time for channel in self.channels)
        return seconds if math.isfinite(seconds) else 0

    async def _rotate_channel_if_needed(self) -> None:
        if (
            len(self._current_channel.unacked) < CHANNEL_ROTATION_THRESHOLD
            or len(self.channels) >= MAX_CHANNEL_COUNT
        ):
            return
        if channel := await self._connection.open_optional_channel():
            self._current_channel, self._stale_tag = self._add_channel(channel), 0

    # Prefetch

    async def _run(self) -> None:
        end_error: BrokerError = ChannelClosedError()
        try:
            await race([self.ended.wait(), self._run_prefetch_loop()])
        except BrokerError as error:
            end_error = error
        finally:
            self.mark_unusable(end_error)

    async def _run_prefetch_loop(self) -> None:
        """Adjust the prefetch ten times a second while messages flow, and never while idle."""
        ack_rate = message_size = 0.0
        while True:
            if not (ack_rate >= 1 or self._current_channel.unacked or len(self.channels) > 1):
                await self._demand_changed.wait()
            self._demand_changed.clear()
            self._lookahead_needed.clear()
            self._close_drained_channels()
            if self._arrival_count:
                message_size = self._arrival_bytes / self._arrival_count
            held_count = sum(len(channel.unacked) for channel in self.channels)
            self._steady_prefetch = get_steady_prefetch(
                self._subscription, held_count, ack_rate, message_size, self._get_round_trip_time()
            )
            started_at = monotonic()
            await self._adjust_prefetch(message_size)
            await wait_for_event(PREFETCH_WINDOW, self._lookahead_needed)
            ack_count = sum(channel.ack_count for channel in self.channels)
            for channel in self.channels:
                channel.ack_count = 0
            current_rate = ack_count / max(monotonic() - started_at, PREFETCH_WINDOW)
            ack_rate = max(current_rate, (ack_rate + current_rate) / 2)  # Only a decrease is smoothed.

    async def _adjust_prefetch(self, message_size: float) -> None:
        steady_prefetch = self._steady_prefetch
        has_arrivals = self._arrival_count > 0
        stale_tag, self._stale_tag = self._stale_tag, self._current_channel.last_tag
        # Reset first, as a new consumer's messages can arrive before its confirmation.
        self._arrival_count = self._arrival_bytes = 0
        demand = self._get_demand()
        peak_demand, self._peak_demand = max(self._peak_demand, demand), 0
        if demand and (demand > steady_prefetch or not has_arrivals) and self._is_stalled():
            prefetch = max(steady_prefetch, get_lookahead_prefetch(demand, message_size))
            await self._replace_consumer(prefetch, may_rotate=True)
            return
        is_filling = self._is_lookahead and has_arrivals and not self._is_acking()
        if steady_prefetch < self._prefetch / 3 and not is_filling:
            await self._cancel_consumer()
            demand = self._get_demand()
        if self._consumer_tag is None:
            if demand:
                await self._replace_consumer(steady_prefetch, may_rotate=True)
        elif self._get_shortage(peak_demand, stale_tag) > steady_prefetch * MAX_SHORTAGE_FRACTION:
            await self._replace_consumer(steady_prefetch, may_rotate=True)
        elif demand and (
            steady_prefetch > self._prefetch * 1.5
            or self._prefetch < self._subscription.concurrency <= steady_prefetch
        ):
            await self._replace_consumer(steady_prefetch, may_rotate=False)

    def _is_acking(self) -> bool:
        return (
            bool(self._current_channel.unconfirmed)
            or monotonic() - self._current_channel.last_ack_at < PREFETCH_WINDOW
        )

    def _is_stalled(self) -> bool:
        """Return whether the caller holds the full prefetch and acks none of it, as during an outage."""
        if (
            self._consumer_tag is None
            or len(self._current_channel.unacked) < self._prefetch
            or self._is_acking()
        ):
            return False
        return self._count_unacked(self._current_channel.last_tag) >= self._prefetch

    def _get_shortage(self, demand: int, stale_tag: int) -> int:
        """Return the part of `demand` that is not met because long-held messages occupy the prefetch."""
        stale_count = self._count_unacked(stale_tag) - len(self._current_channel.unconfirmed)
        return min(demand, self._prefetch) - (self._prefetch - stale_count)

    def _count_unacked(self, max_tag: int) -> int:
        """Count the current consumer's unacked messages up to `max_tag`."""
        unacked = self._current_channel.unacked
        return sum(
            tag <= max_tag and consumer_tag == self._consumer_tag for tag, consumer_tag in unacked.items()
        )

    async def _replace_consumer(self, prefetch: int, *, may_rotate: bool) -> None:
        async with self._replace_lock:
            old_channel, old_consumer_tag = self._current_channel, self._consumer_tag
            self._consumer_tag = None
            if may_rotate:
                await self._rotate_channel_if_needed()
            self._prefetch, self._is_lookahead = prefetch, prefetch > self._steady_prefetch
            self._consumer_tag = await self._current_channel.consume(self._subscription.subject, prefetch)
            if old_consumer_tag is not None:
                await old_channel.channel.cancel_consumer(old_consumer_tag)
        # The new prefetch may have filled up before `_consumer_tag` was set.
        self.notify_demand()

    async def _cancel_consumer(self) -> None:
        async with self._replace_lock:
            consumer_tag, self._consumer_tag = self._consumer_tag, None
            if consumer_tag is not None:
                await self._current_channel.channel.cancel_consumer(consumer_tag)
