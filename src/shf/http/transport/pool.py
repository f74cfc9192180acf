"""The connections of one subscription to one origin, and the policy for reusing and replacing them."""

import asyncio
import errno
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from shf.core.concurrency import TaskSet
from shf.core.models import ErrorKind
from shf.http.descriptors import get_max_connection_count
from shf.http.request import Request
from shf.http.transport.base import (
    Connection,
    HttpResponse,
    RequestNotSentError,
    StaleConnectionError,
    TransportError,
)
from shf.http.transport.connector import Connector, create_exhaustion_error, translate_connect_error
from shf.http.transport.http1 import Http1Connection
from shf.http.transport.stream import Stream
from shf.http.transport.timeouts import TimeoutQueue

IDLE_SWEEP_INTERVAL = 0.5
ROUTE_CHECK_INTERVAL = 15.0
MAX_NEW_CONNECTION_REJECTIONS = 3
"""A server that rejects a request on this many new connections is unavailable."""


@dataclass(frozen=True, slots=True)
class PoolLimits:
    timeout: float
    connect_timeout: float
    max_body_bytes: int


class PoolGroup:
    """All pools of the process. It owns their tasks, and shares the file descriptors among them."""

    def __init__(self, tasks: TaskSet) -> None:
        self.tasks = tasks
        self.active_pools: set[ConnectionPool] = set()
        """Those with a connection. The others hold no resource, and need no closing."""
        self.max_connection_count = get_max_connection_count()
        self.connection_count = 0
        self.generation = 0

    def retire_connections(self) -> None:
        """Retire every connection, including those that are still being opened."""
        self.generation += 1
        for pool in self.active_pools:
            pool.retire_connections()

    def has_capacity(self) -> bool:
        """Return whether another connection is allowed, after closing idle ones if necessary."""
        if self.connection_count >= self.max_connection_count:
            for pool in self.active_pools:
                pool.close_idle_connections()
        return self.connection_count < self.max_connection_count


class ConnectionPool:
    """Gives each request a connection of its own. The subscription's `concurrency` bounds their number."""

    def __init__(self, connector: Connector, limits: PoolLimits, group: PoolGroup) -> None:
        self._connector = connector
        self._limits = limits
        self._group = group
        self._timeouts = TimeoutQueue(limits.timeout)
        self._connections: dict[Stream, tuple[Connection, Hashable]] = {}
        """Every open connection, with the route by which it was opened."""
        self._connecting_count = 0
        self._idle: list[Connection] = []
        """A stack, so that the connections that the load does not need expire."""

    async def send(self, request: Request) -> HttpResponse:
        """Send `request`, again for as long as it provably was not processed. Raise TransportError."""
        rejection_count, resend_deadline = 0, None
        while True:
            connection = self._acquire(request) or await self._wait_for_connection(request)
            try:
                return await connection.send(request)
            except StaleConnectionError:
                self.close_idle_connections()
                raise
            except RequestNotSentError as error:
                self.close_idle_connections()
                rejection_count += not error.is_connection_used
                resend_deadline = resend_deadline or monotonic() + self._limits.connect_timeout
                if rejection_count >= MAX_NEW_CONNECTION_REJECTIONS or monotonic() > resend_deadline:
                    raise
            finally:
                self._release(connection)

    def close_idle_connections(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def retire_connections(self) -> None:
        """Let the requests in flight finish, and use new connections for all others."""
        for connection, _ in self._connections.values():
            connection.is_retired = True

    def close(self) -> None:
        for connection, _ in list(self._connections.values()):
            connection.close()

    def _acquire(self, request: Request) -> Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if (
                connection.is_reusable
                and not connection.is_retired
                and monotonic() < connection.idle_deadline
            ):
                return connection
            connection.close()
        return None

    def _release(self, connection: Connection) -> None:
        if connection.is_reusable and not connection.is_retired:
            connection.idle_deadline = monotonic() + connection.idle_timeout
            self._idle.append(connection)
        else:
            connection.close()

    async def _wait_for_connection(self, request: Request) -> Connection:
        return await self._connect()

    async def _connect(self) -> Connection:
        # Waiting for a descriptor would bunch up requests that hold rate-limit permits. One connection
        # is always allowed, so that other subscriptions cannot starve this one.
        if not self._group.has_capacity() and (self._connections or self._connecting_count):
            raise create_exhaustion_error(errno.EMFILE)
        self._connecting_count += 1
        self._group.connection_count += 1
        stream, generation = None, self._group.generation
        try:
            async with asyncio.timeout(self._limits.connect_timeout) as timeout:
                route = await self._connector.get_route()
                stream = await self._connector.connect(self._unregister)
                connection = await self._create_connection(stream)
        except BaseException as error:
            if stream is not None:
                stream.close()
            if isinstance(error, TimeoutError) and timeout.expired():
                detail = f"no connection in {self._limits.connect_timeout:g}s"
                raise TransportError(ErrorKind.CONNECT, detail) from None
            if isinstance(error, OSError):
                raise translate_connect_error(error) from None
            raise
        finally:
            self._connecting_count -= 1
            self._group.connection_count -= 1
        connection.is_retired = generation != self._group.generation
        if not stream.tcp_transport.is_closing():
            self._register(stream, connection, route)
        return connection

    async def _create_connection(self, stream: Stream) -> Connection:
        proxy_headers = self._connector.get_forward_proxy_headers()
        return Http1Connection(stream, self._timeouts, self._limits.max_body_bytes, proxy_headers)

    def _register(self, stream: Stream, connection: Connection, route: Hashable) -> None:
        self._connections[stream] = connection, route
        self._group.connection_count += 1
        if self not in self._group.active_pools:
            self._group.active_pools.add(self)
            self._group.tasks.spawn(self._run_maintenance(), name="connection pool")

    def _unregister(self, stream: Stream) -> None:
        if self._connections.pop(stream, None) is not None:
            self._group.connection_count -= 1

    async def _run_maintenance(self) -> None:
        route_checks = self._group.tasks.spawn(self._run_route_check_loop(), name="dns check")
        try:
            while self._connections:
                await asyncio.sleep(IDLE_SWEEP_INTERVAL)
                self._close_expired_connections(monotonic())
        finally:
            route_checks.cancel()
            self._group.active_pools.discard(self)
            self.close()

    def _close_expired_connections(self, now: float) -> None:
        while self._idle and self._idle[0].idle_deadline <= now:
            self._idle.pop(0).close()

    async def _run_route_check_loop(self) -> None:
        while True:
            await asyncio.sleep(ROUTE_CHECK_INTERVAL)
            with suppress(TransportError):  # While DNS fails, the existing connections are all there is.
                current_route = await self._connector.get_route()
                for connection, route in self._connections.values():
                    connection.is_retired |= route != current_route
