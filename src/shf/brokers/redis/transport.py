"""The options of redis-py's connections, and the translation of their connect errors."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import redis.asyncio
from redis import exceptions
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from shf.brokers.errors import BrokerConnectionError, BrokerError, NonRetryableBrokerError
from shf.brokers.reconnect import translate_connect_error
from shf.brokers.redis.errors import format_redis_error
from shf.brokers.redis.overrides import set_ssl_context
from shf.config import Address, RedisConfig, TlsConfig


class _TlsConnection(redis.asyncio.SSLConnection):
    def __init__(self, *, tls_config: TlsConfig, **options: Any) -> None:
        super().__init__(**options)
        set_ssl_context(self, tls_config.create_ssl_context())


class TransportFactory:
    """For the servers that share one user and password: the data nodes, or the sentinels."""

    def __init__(self, config: RedisConfig, credentials_key: str) -> None:
        """`credentials_key` is the config key that an authentication error names."""
        self._credentials_key = credentials_key
        self._options: dict[str, Any] = {
            "connection_class": redis.asyncio.Connection,
            "username": None,
            "password": None,
            "protocol": 2,
            "retry": Retry(NoBackoff(), 0),  # A command whose response was lost may have run.
            "encoding_errors": "surrogateescape",  # A key from a stored record can contain escaped bytes.
            "driver_info": None,
        }
        if config.url.startswith("rediss://"):
            self._options |= {"connection_class": _TlsConnection, "tls_config": config.tls or TlsConfig()}

    def set_credentials(self, user: str | None, password: str | None) -> None:
        self._options |= {"username": user, "password": password}

    def get_options(self, timeout: float) -> dict[str, Any]:
        """Return the keyword arguments for redis-py's `ConnectionPool` and `ClusterNode`."""
        return self._options | {"socket_timeout": timeout, "socket_connect_timeout": timeout}

    @asynccontextmanager
    async def track_transports(self, timeout: float) -> AsyncIterator[dict[str, Any]]:
        """Yield `get_options`, and on exit close every connection that redis-py has created with them.

        Unlike redis-py's `aclose` methods it never suspends, so a cancellation cannot leave one open.
        """
        transports: list[redis.asyncio.Connection] = []

        def create_and_track(**options: Any) -> redis.asyncio.Connection:
            transports.append(self._options["connection_class"](**options))
            return transports[-1]

        try:
            yield self.get_options(timeout) | {"connection_class": create_and_track}
        finally:
            for transport in transports:
                await transport.disconnect(nowait=True)

    def create_transport(self, address: Address, database: int, timeout: float) -> redis.asyncio.Connection:
        options = self.get_options(timeout)
        connection_class: type[redis.asyncio.Connection] = options.pop("connection_class")
        return connection_class(host=address.host, port=address.port, db=database, **options)

    def translate_error(self, error: BaseException, server: str, timeout: float) -> BrokerError:
        """Return the BrokerError for a failed connect to the server with the description `server`."""
        if isinstance(error, exceptions.AuthenticationError):
            has_credentials = self._options["username"] or self._options["password"]
            credentials = "the user and password" if has_credentials else "a client without a password"
            return NonRetryableBrokerError(f"{server} refused {credentials}: check {self._credentials_key}")
        if isinstance(error, exceptions.NoPermissionError):
            return NonRetryableBrokerError(f"{server} denied a permission: {format_redis_error(error)}")
        if isinstance(error, exceptions.ResponseError):
            return NonRetryableBrokerError(f"{server} refused the connection: {format_redis_error(error)}")
        if isinstance(error, exceptions.TimeoutError):
            return BrokerConnectionError(f"{server}: timed out after {timeout:g}s")
        return translate_connect_error(server, error.__cause__ or error, "redis.tls")
