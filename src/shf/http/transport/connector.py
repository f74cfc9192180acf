"""Opens streams to one origin: DNS, a race of IPv4 and IPv6, the proxy tunnel and TLS."""

import asyncio
import errno
import math
import os
import socket
import ssl
from collections.abc import Callable, Hashable, Sequence
from http import HTTPStatus
from time import monotonic

from aiohappyeyeballs import AddrInfoType, start_connection

from shf.core.concurrency import TaskSet
from shf.core.descriptors import EXHAUSTION_ERRNOS, probe_exhaustion
from shf.core.models import ErrorKind, HeaderPairs
from shf.core.url import Url
from shf.http.descriptors import format_exhaustion
from shf.http.transport.base import TransportError
from shf.http.transport.http1 import Http1Connection
from shf.http.transport.stream import Stream, open_stream
from shf.http.transport.timeouts import TimeoutQueue

HAPPY_EYEBALLS_DELAY = 0.25
DNS_CACHE_TTL = 1.0
"""Long enough for a burst of connections to share one lookup."""

type GetSslContext = Callable[[bool], ssl.SSLContext]
"""Returns the current context. The argument is whether it offers HTTP/2."""


async def resolve_host(host: str, port: int) -> Sequence[AddrInfoType]:
    return await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)


def create_exhaustion_error(error_number: int) -> TransportError:
    return TransportError(ErrorKind.NO_FILE_DESCRIPTOR, format_exhaustion(error_number))


class Connector:
    def __init__(
        self, url: Url, proxy: Url | None, get_ssl_context: GetSslContext, tasks: TaskSet, *, is_http2: bool
    ) -> None:
        self._tasks = tasks
        self._url = url
        self._proxy = proxy
        self._peer = proxy or url
        self._get_ssl_context = get_ssl_context
        self._is_http2 = is_http2
        self._is_tunneled = proxy is not None and url.scheme == "https"
        authorization = proxy and proxy.get_basic_authorization()
        self._proxy_headers = [("Proxy-Authorization", authorization)] if authorization else []
        self._lookup: asyncio.Task[None] | None = None
        self._lookup_result: Sequence[AddrInfoType] | Exception = ()
        self._lookup_started_at = -math.inf

    def get_forward_proxy_headers(self) -> HeaderPairs | None:
        """Return the headers that each request needs for a proxy that reads it, or None if none does."""
        return None if self._proxy is None or self._is_tunneled else self._proxy_headers

    async def get_route(self) -> Hashable:
        """Return a value that changes when existing connections may lead to the wrong server."""
        if self._is_tunneled:
            return object()  # The proxy resolves the name, so a change is not visible here.
        return frozenset(address[4] for address in await self._resolve())

    async def connect(self, on_close: Callable[[Stream], None]) -> Stream:
        """Raise TransportError or OSError. The caller limits the time."""
        sock = await start_connection(await self._resolve(), happy_eyeballs_delay=HAPPY_EYEBALLS_DELAY)
        stream = await open_stream(sock, on_close)
        try:
            if self._proxy is not None and self._proxy.scheme == "https":
                await self._start_tls(stream, self._proxy.host, is_http2=False)
            if self._is_tunneled:
                await self._open_tunnel(stream)
            if self._url.scheme == "https":
                await self._start_tls(stream, self._url.host, is_http2=self._is_http2)
        except BaseException:
            stream.close()
            raise
        return stream

    async def _resolve(self) -> Sequence[AddrInfoType]:
        now = monotonic()
        if self._lookup is None or (self._lookup.done() and now > self._lookup_started_at + DNS_CACHE_TTL):
            # A lookup in a thread cannot be cancelled. Shared, a hung one occupies only one thread.
            self._lookup = self._tasks.spawn(self._run_lookup(), name="dns lookup")
            self._lookup_started_at = now
        if not self._lookup.done():
            await asyncio.wait([self._lookup])
        if not isinstance(result := self._lookup_result, Exception):
            return result
        # Without a descriptor, glibc's resolver reports "Name or service not known".
        if error_number := probe_exhaustion():
            raise create_exhaustion_error(error_number)
        raise TransportError(ErrorKind.DNS, getattr(result, "strerror", None) or str(result))

    async def _run_lookup(self) -> None:
        try:
            self._lookup_result = await resolve_host(self._peer.host, self._peer.port)
        except (OSError, UnicodeError) as error:
            self._lookup_result, self._lookup_started_at = error, -math.inf

    async def _start_tls(self, stream: Stream, host: str, *, is_http2: bool) -> None:
        try:
            await stream.start_tls(self._get_ssl_context(is_http2), host)
        except OSError as error:
            detail = (
                getattr(error, "verify_message", None) or str(error) or "the server closed the connection"
            )
            raise TransportError(ErrorKind.TLS, detail) from None

    async def _open_tunnel(self, stream: Stream) -> None:
        url = self._url
        authority = f"[{url.host}]:{url.port}" if ":" in url.host else f"{url.host}:{url.port}"
        try:
            response = await Http1Connection(stream, TimeoutQueue(math.inf), 0).open_tunnel(
                authority, self._proxy_headers
            )
        except TransportError as error:
            raise TransportError(ErrorKind.CONNECT, f"proxy: {error.detail}") from None
        if not HTTPStatus.OK <= response.status < HTTPStatus.MULTIPLE_CHOICES:
            raise TransportError(
                ErrorKind.CONNECT, f"the proxy responded to CONNECT with status {response.status}"
            )


def translate_connect_error(error: OSError) -> TransportError:
    if error.errno in EXHAUSTION_ERRNOS:
        return create_exhaustion_error(error.errno)
    if error.errno == errno.ECONNREFUSED:
        return TransportError(ErrorKind.REFUSED)
    return TransportError(ErrorKind.CONNECT, os.strerror(error.errno) if error.errno else str(error))
