"""Heartbeats between replicas, over Redis Pub/Sub."""

import asyncio
from collections.abc import Callable

from shf.brokers.redis.connection_manager import ConnectionManager
from shf.core.concurrency import gather_or_cancel

CHANNEL_PREFIX = "shf:heartbeats:"


class HeartbeatChannel:
    def __init__(self, connections: ConnectionManager) -> None:
        self._connections = connections
        # Channels, unlike keys, are shared by all databases of a server.
        self._name = f"{CHANNEL_PREFIX}{connections.database}"

    async def run(self, outgoing: asyncio.Queue[bytes], on_heartbeat: Callable[[bytes], None]) -> None:
        """Subscribe, then publish each item of `outgoing`. Ends only with BrokerError."""
        publisher = await self._connections.get_any_shared_connection()
        # A subscribed RESP2 connection cannot run ordinary commands.
        subscriber = await self._connections.connect(publisher.address)

        async def run_publish_loop() -> None:
            while True:
                await publisher.call("PUBLISH", self._name, await outgoing.get())

        try:
            subscriber.on_pubsub_message = on_heartbeat
            await subscriber.call("SUBSCRIBE", self._name)
            await gather_or_cancel(
                [subscriber.raise_on_close(), publisher.raise_on_close(), run_publish_loop()]
            )
        finally:
            await subscriber.aclose()
