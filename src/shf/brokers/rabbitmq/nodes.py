"""Chooses the node to connect to, among the configured URLs."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from urllib.parse import urlsplit

from shf.brokers.errors import BrokerConnectionError, BrokerError, NonRetryableBrokerError
from shf.brokers.rabbitmq.client import Client
from shf.brokers.rabbitmq.errors import translate_errors, translate_handshake_error
from shf.config import RabbitMQConfig, TlsConfig
from shf.core.concurrency import gather_or_cancel

CONNECT_TIMEOUT = 5.0
CLOSE_TIMEOUT = 1.0
AMQP_HEARTBEAT_TIMEOUT = 10
# With another node to fail over to, an unresponsive one is detected sooner.
FAILOVER_HEARTBEAT_TIMEOUT = 5


class NodeList:
    """The URLs in order of preference. A node that fails moves to the end, for all connections."""

    def __init__(self, config: RabbitMQConfig) -> None:
        self._urls: list[str] = []
        self.reconfigure(config)
        self._tls = config.tls or TlsConfig()
        self._heartbeat_timeout = (
            FAILOVER_HEARTBEAT_TIMEOUT if len(self._urls) > 1 else AMQP_HEARTBEAT_TIMEOUT
        )

    def reconfigure(self, config: RabbitMQConfig) -> None:
        """Use the credentials of `config` for later connections."""
        if set(config.urls) != set(self._urls):
            self._urls = list(dict.fromkeys(config.urls))

    def demote(self, url: str) -> None:
        self._urls.sort(key=url.__eq__)

    async def connect(self, connection_name: str) -> tuple[str, Client]:
        """Return the URL and the client of the first node that accepts. The error names each node's cause."""
        errors = []
        for url in self._urls.copy():
            try:
                return url, await self._connect_to(url, connection_name)
            except BrokerError as error:
                errors.append(error)
                self.demote(url)
        is_retryable = not all(isinstance(error, NonRetryableBrokerError) for error in errors)
        # Sorted, so that a repeated failure has the same text.
        message = "; ".join(sorted(map(str, errors)))
        raise BrokerConnectionError(message) if is_retryable else NonRetryableBrokerError(message)

    async def find_unusable(self) -> list[str]:
        """Return a warning for each node that a failover could not use now."""
        if len(self._urls) == 1:
            return []
        return sorted(filter(None, await gather_or_cancel([self._probe(url) for url in self._urls])))

    async def _probe(self, url: str) -> str | None:
        try:
            client = await self._connect_to(url, "shf check")
        except BrokerError as error:
            return f"not available for failover: {error}"
        await close_with_timeout(client.close())
        return None

    async def _connect_to(self, url: str, connection_name: str) -> Client:
        parts = urlsplit(url)
        # aiormq uses the first value of a parameter, so the URL's own `heartbeat` takes precedence.
        query = f"{parts.query}&heartbeat={self._heartbeat_timeout}".lstrip("&")
        client = Client(parts._replace(query=query).geturl())
        try:
            if parts.scheme == "amqps":
                client.ssl_context = self._tls.create_ssl_context()
            async with asyncio.timeout(CONNECT_TIMEOUT):
                await client.connect({"connection_name": connection_name})
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError | TimeoutError):
                # aiormq connects in a task of its own, which can complete before the cancellation arrives.
                await close_with_timeout(client.close())
            if not isinstance(error, Exception):
                raise
            raise translate_handshake_error(error, parts.netloc.rpartition("@")[2], client.vhost) from None
        return client


async def close_with_timeout(closing: Awaitable[None]) -> None:
    # The channel or connection can be in any state, and is not used again.
    with suppress(BrokerError), translate_errors():
        async with asyncio.timeout(CLOSE_TIMEOUT):
            await closing
