"""A shared connection that is established on demand, and the translation of connect errors."""

import asyncio
import os
import socket
import ssl
from collections.abc import Awaitable, Callable
from time import monotonic

from shf.brokers.errors import BrokerConnectionError, BrokerError, NonRetryableBrokerError
from shf.core.concurrency import preserve_cancellation
from shf.core.descriptors import EXHAUSTION_ERRNOS, probe_exhaustion

# A connect error is cached for this many seconds, so that concurrent callers cause one attempt in total.
CONNECT_ERROR_CACHE_TTL = 0.25


class LazyConnection[C]:
    def __init__(self, connect: Callable[[], Awaitable[C]], is_open: Callable[[C], bool]) -> None:
        self._connect = connect
        self._is_open = is_open
        self._lock = asyncio.Lock()
        self._cached_error: tuple[float, BrokerError] | None = None
        self.current: C | None = None

    async def get(self) -> C:
        """Return the open connection, or try once to connect. Raises BrokerError."""
        return self._get_if_open() or await self._reconnect()

    def _get_if_open(self) -> C | None:
        return self.current if self.current is not None and self._is_open(self.current) else None

    async def _reconnect(self) -> C:
        async with self._lock:
            if connection := self._get_if_open():
                return connection
            if (
                self._cached_error is not None
                and monotonic() - self._cached_error[0] < CONNECT_ERROR_CACHE_TTL
            ):
                raise type(self._cached_error[1])(str(self._cached_error[1]))
            try:
                with preserve_cancellation():
                    self.current = await self._connect()
            except BrokerError as error:
                self._cached_error = monotonic(), error
                raise
            return self.current


def translate_connect_error(
    server_description: str, cause: BaseException, tls_config_key: str
) -> BrokerError:
    """Return the BrokerError for `cause`. A certificate error is not retryable."""
    if exhaustion_errno := _get_exhaustion_errno(cause):
        return BrokerConnectionError(f"{server_description}: {os.strerror(exhaustion_errno).lower()}")
    if isinstance(cause, ssl.SSLCertVerificationError) or "CERTIFICATE" in format_connect_error(cause):
        return NonRetryableBrokerError(
            f"{server_description}: {format_connect_error(cause)}; check {tls_config_key}"
        )
    return BrokerConnectionError(f"{server_description}: {format_connect_error(cause)}")


def _get_exhaustion_errno(cause: BaseException) -> int | None:
    """Return EMFILE or ENFILE if a lack of file descriptors explains `cause`."""
    if isinstance(cause, OSError) and cause.errno == socket.EAI_NONAME:
        # getaddrinfo reports an unknown name when it cannot open /etc/hosts or a socket.
        return probe_exhaustion()
    return cause.errno if isinstance(cause, OSError) and cause.errno in EXHAUSTION_ERRNOS else None


def format_connect_error(error: BaseException) -> str:
    """Return a short description of why a connection could not be established."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"the server certificate is not trusted ({error.verify_message})"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason or error.strerror})"
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, OSError) and error.errno:
        description = os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
        return f"{error.filename}: {description}" if error.filename else description.lower()
    return str(error) or type(error).__name__
