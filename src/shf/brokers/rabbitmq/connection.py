"""A lazily opened AMQP connection and its channels.

It uses aiormq, the layer under aio-pika. aio-pika's automatic reconnection would restore consumers without
notice, although every delivery tag that shf holds is invalid by then.
"""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any, cast

import aiormq
from pamqp.base import Frame
from pamqp.commands import Queue

from shf.brokers.errors import BrokerError
from shf.brokers.rabbitmq.client import Client, patch_pamqp, write_frames
from shf.brokers.rabbitmq.delivery_filter import DeliveryCallback
from shf.brokers.rabbitmq.errors import translate_error, translate_errors
from shf.brokers.rabbitmq.nodes import CLOSE_TIMEOUT, NodeList, close_with_timeout
from shf.brokers.reconnect import LazyConnection
from shf.core.concurrency import AsyncResource, TaskSet

CALL_TIMEOUT = 20.0
LIVENESS_PROBE_TIMEOUT = 2.0
IDLE_CHANNEL_TIMEOUT = 1.0
# RabbitMQ reports a quorum queue as empty if it does not respond within this time, so shf asks again.
QUEUE_STAT_TIMEOUT = 0.25


class Channel:
    """An AMQP channel. RabbitMQ closes it on any error, so each operation that can fail alone uses one."""

    def __init__(self, raw: aiormq.Channel, tasks: TaskSet) -> None:
        """`tasks` owns the calls, which can outlive a canceled caller."""
        self.raw = raw
        self.error: BrokerError | None = None
        self.ended = asyncio.Event()
        self._tasks = tasks
        self._consumer_count = 0
        raw.closing.add_done_callback(self._on_closed)
        raw.on_consumer_cancel_callbacks.add(
            lambda _: self.mark_unusable(
                BrokerError(
                    "RabbitMQ canceled the consumer; its queue was deleted, or the consumer timeout expired"
                )
            )
        )

    @property
    def is_open(self) -> bool:
        return self.error is None and not self.raw.is_closed

    async def call[T](self, request: Coroutine[Any, Any, T]) -> T:
        """Await `request`, a method call on `raw`, for up to `CALL_TIMEOUT` seconds. Raises BrokerError."""
        task = cast(asyncio.Task[T], self._tasks.spawn(cast(Any, request)))
        try:
            with translate_errors():
                async with asyncio.timeout(CALL_TIMEOUT):
                    return await asyncio.shield(task)
        finally:
            if not task.done():
                self._tasks.spawn(_cancel_after_grace_period(task))

    async def get_ready_count(self, queue: str) -> int:
        """Return the number of ready messages in `queue`. Raises NotFoundError."""
        return (await self.inspect_queue(queue)).message_count or 0

    async def inspect_queue(self, queue: str) -> Queue.DeclareOk:
        """Return the ready messages and the consumers of `queue`. Raises NotFoundError."""
        started_at = monotonic()
        info = await self.call(self.raw.queue_declare(queue, passive=True))
        if info.message_count or info.consumer_count or monotonic() - started_at < QUEUE_STAT_TIMEOUT:
            return info
        return await self.call(self.raw.queue_declare(queue, passive=True))

    async def consume(
        self, queue: str, prefetch_count: int, callback: DeliveryCallback, *, no_ack: bool = False
    ) -> str:
        """Start a consumer and return its tag. `callback` replaces that of the channel's other consumers."""
        cast(Client, self.raw.connection).delivery_filter.set_callback(self.raw, callback)
        self._consumer_count += 1
        consumer_tag = f"shf-{self._consumer_count:09}"
        await self.call(self.raw.basic_qos(prefetch_count=prefetch_count))
        await self.call(
            self.raw.basic_consume(queue, ignore_delivery, consumer_tag=consumer_tag, no_ack=no_ack)
        )
        return consumer_tag

    async def cancel_consumer(self, consumer_tag: str) -> None:
        """Stop a consumer. Its unacked messages stay on this channel."""
        await self.call(self.raw.basic_cancel(consumer_tag))

    def write(self, frames: Iterable[Frame]) -> None:
        """Send `frames` in one write, without confirmation."""
        if not self.raw.is_closed:
            write_frames(self.raw, list(frames))

    async def raise_on_end(self) -> None:
        """Wait until the channel has ended, and raise its `error`."""
        await self.ended.wait()
        raise cast(BrokerError, self.error)

    def mark_unusable(self, error: BrokerError) -> None:
        """Mark the channel as unusable, without closing it. The first `error` is kept."""
        self.error = self.error or error
        self.ended.set()

    async def close(self) -> None:
        """Close the channel, which makes RabbitMQ requeue its unacked messages. Never raises."""
        # If canceled, aiormq would send Channel.Close twice, and RabbitMQ would close the connection.
        await close_with_timeout(asyncio.shield(self._tasks.spawn(self.raw.close())))

    def _on_closed(self, closing: asyncio.Future[Any]) -> None:
        self.mark_unusable(translate_error(None if closing.cancelled() else closing.exception()))


class Connection(AsyncResource):
    """Connects on first use, and again after a lost connection."""

    def __init__(self, nodes: NodeList, purpose: str) -> None:
        """`purpose` is part of the connection name that RabbitMQ's management tools show."""
        patch_pamqp()
        self._nodes = nodes
        self._url = ""
        """That of the current or last connection."""
        self._name = f"shf {purpose}"
        self._client = LazyConnection(self._connect, lambda client: client.is_opened)
        # The error of a call is raised to its caller, and is irrelevant once the caller is canceled.
        self._call_tasks = TaskSet(on_error=lambda _: None)
        self._idle_channels: dict[Channel, asyncio.TimerHandle] = {}

    async def open_channel(self, *, publisher_confirms: bool = False) -> Channel:
        return await self._open_channel(await self._client.get(), None, publisher_confirms)

    async def open_optional_channel(self) -> Channel | None:
        """Return None if half of `channel_max` is in use: the rest is reserved for required channels."""
        client = await self._client.get()
        number = client.find_low_channel_number()
        return None if number is None else await self._open_channel(client, number, publisher_confirms=False)

    @asynccontextmanager
    async def open_temporary_channel(self) -> AsyncIterator[Channel]:
        channel = await self.open_channel()
        try:
            yield channel
        finally:
            await channel.close()

    @asynccontextmanager
    async def borrow_channel(self) -> AsyncIterator[Channel]:
        """Yield a reusable channel, for calls that leave no consumer or unacked message on it.

        Opening and closing one costs several times as much as the call.
        """
        channel = self._pop_idle_channel() or await self.open_channel()
        try:
            yield channel
        except BaseException:
            await channel.close()
            raise
        loop = asyncio.get_running_loop()
        self._idle_channels[channel] = loop.call_later(
            IDLE_CHANNEL_TIMEOUT, self._close_idle_channel, channel
        )

    async def disconnect_if_unresponsive(self) -> None:
        """Disconnect unless a channel can be opened and closed within `LIVENESS_PROBE_TIMEOUT` seconds.

        RabbitMQ stops reading from a connection that has sent many messages to an unresponsive queue.
        """
        try:
            async with asyncio.timeout(LIVENESS_PROBE_TIMEOUT):
                with suppress(BrokerError):
                    async with self.open_temporary_channel():
                        pass
        except TimeoutError:
            await self._disconnect()

    async def aclose(self) -> None:
        while self._pop_idle_channel():
            pass
        try:
            await self._disconnect()
        finally:
            await self._call_tasks.cancel()

    def _pop_idle_channel(self) -> Channel | None:
        while self._idle_channels:
            channel, timer = self._idle_channels.popitem()
            timer.cancel()
            if channel.is_open:
                return channel
        return None

    def _close_idle_channel(self, channel: Channel) -> None:
        del self._idle_channels[channel]
        self._call_tasks.spawn(channel.close())

    async def _open_channel(self, client: Client, number: int | None, publisher_confirms: bool) -> Channel:
        with translate_errors():
            async with asyncio.timeout(CALL_TIMEOUT):
                raw = await client.channel(number, publisher_confirms, frame_buffer_size=0)
        return Channel(cast(aiormq.Channel, raw), self._call_tasks)

    async def _connect(self) -> Client:
        if self._client.current is not None:
            self._nodes.demote(self._url)
        self._url, client = await self._nodes.connect(self._name)
        return client

    async def _disconnect(self) -> None:
        if self._client.current is not None:
            await close_with_timeout(self._client.current.close())


async def ignore_delivery(_: object) -> None:
    """The callback that aiormq requires for a consumer. `DeliveryFilter` takes the deliveries."""


async def _cancel_after_grace_period(task: asyncio.Task[Any]) -> None:
    """Cancel the call `task` unless it ends within `CLOSE_TIMEOUT` seconds.

    aiormq closes the channel of a canceled call. If RabbitMQ is closing that channel for an error at the
    same time, it closes the whole connection.
    """
    await asyncio.wait([task], timeout=CLOSE_TIMEOUT)
    task.cancel()
