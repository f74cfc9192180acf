"""A pool whose requests share HTTP/2 connections, where the server supports that."""

import asyncio
import math
from time import monotonic

from shf.http.request import Request
from shf.http.transport.base import Connection, TransportError
from shf.http.transport.connector import Connector
from shf.http.transport.http2 import Http2Connection
from shf.http.transport.pool import ConnectionPool, PoolGroup, PoolLimits
from shf.http.transport.stream import Stream

MAX_SHARED_HEADER_LENGTH = 4096
"""nginx ends the whole connection, with every request on it, over one header that exceeds its 4 or 8 KiB."""


class MultiplexingPool(ConnectionPool):
    """Opens a further connection whenever all have reached the server's stream limit."""

    def __init__(self, connector: Connector, limits: PoolLimits, group: PoolGroup) -> None:
        super().__init__(connector, limits, group)
        self._shared: list[Http2Connection] = []
        self._connect_lock = asyncio.Lock()
        self._connect_error: TransportError | None = None
        self._is_http1_origin = False

    def close_idle_connections(self) -> None:
        super().close_idle_connections()
        self._close_expired_connections(math.inf)

    def _acquire(self, request: Request) -> Connection | None:
        if self._shared and not _needs_isolation(request):
            for connection in self._shared:
                if connection.can_send() and (
                    connection.stream_count or monotonic() < connection.idle_deadline
                ):
                    return connection
            return None
        return super()._acquire(request)

    def _release(self, connection: Connection) -> None:
        if not isinstance(connection, Http2Connection) or not connection.is_shared:
            super()._release(connection)
        elif not connection.stream_count:
            connection.idle_deadline = monotonic() + connection.idle_timeout
            if connection.is_retired or not connection.is_reusable:
                self._close_expired_connections(monotonic())

    async def _wait_for_connection(self, request: Request) -> Connection:
        if not self._is_http1_origin and not _needs_isolation(request):
            previous_error = self._connect_error
            async with self._connect_lock:
                if connection := self._acquire(request):
                    return connection
                # Requests that waited for one attempt share its failure, instead of each taking a timeout.
                if (error := self._connect_error) is not None and error is not previous_error:
                    raise TransportError(error.kind, error.detail)
                if not self._is_http1_origin:
                    return await self._connect_shared()
        return await self._connect()

    async def _connect_shared(self) -> Connection:
        try:
            connection = await self._connect()
        except TransportError as error:
            self._connect_error = TransportError(error.kind, error.detail)
            raise
        self._connect_error = None
        if isinstance(connection, Http2Connection):
            connection.is_shared = True
            self._shared.append(connection)
        return connection

    async def _create_connection(self, stream: Stream) -> Connection:
        self._is_http1_origin = stream.get_alpn_protocol() != "h2"
        if self._is_http1_origin:
            return await super()._create_connection(stream)
        connection = Http2Connection(stream, self._timeouts, self._limits.max_body_bytes, self._group.tasks)
        await connection.handshake()
        self._group.tasks.spawn(connection.run(), name="http2 connection")
        return connection

    def _close_expired_connections(self, now: float) -> None:
        super()._close_expired_connections(now)
        for connection in self._shared.copy():
            if not connection.stream_count and (now >= connection.idle_deadline or not connection.can_send()):
                connection.close()
                self._shared.remove(connection)


def _needs_isolation(request: Request) -> bool:
    """Return whether `request` may end its connection, which would duplicate the other requests on it."""
    failures = request.message.failures
    if failures is not None and failures.status is None and failures.last_sent_at is not None:
        return True
    for _, value in request.headers:  # noqa: SIM110 - a generator takes three times as long
        if len(value) > MAX_SHARED_HEADER_LENGTH:
            return True
    return False
