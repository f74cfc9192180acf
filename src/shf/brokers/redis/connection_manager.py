"""Establishes, authenticates and owns all connections. sentinel.py and cluster.py extend it."""

from contextlib import suppress
from urllib.parse import unquote, urlsplit

import redis.asyncio
from redis import exceptions

from shf.brokers.errors import BrokerConnectionError, BrokerError, NonRetryableBrokerError
from shf.brokers.reconnect import LazyConnection
from shf.brokers.redis.connection import DEFAULT_MAX_VALUE_BYTES, CommandExecutor, Connection
from shf.brokers.redis.errors import CLUSTER_HINT
from shf.brokers.redis.overrides import disable_socket_timeout
from shf.brokers.redis.transport import TransportFactory
from shf.config import Address, RedisConfig
from shf.core.concurrency import TaskSet, gather_or_cancel

CONNECT_TIMEOUT = 3
DEFAULT_PORT = 6379
# With Sentinel or Cluster: how often to look for a failover, and how long to wait for each server then.
MONITOR_INTERVAL = 1.0
DISCOVERY_TIMEOUT = 2.0

_SENTINEL_HINT = "the server is a sentinel: list it in redis.sentinel.addresses, and not in redis.url"
# SELECT precedes HELLO, so its error is then the only sign of the server's mode.
_HINTS_BY_SELECT_ERROR = {
    "SELECT is not allowed in cluster mode": f"{CLUSTER_HINT}, and remove the database from redis.url",
    "unknown command 'SELECT'": _SENTINEL_HINT,
}


class ConnectionManager:
    """For a single primary at the address in `url`."""

    def __init__(self, config: RedisConfig, tasks: TaskSet) -> None:
        """Take ownership of `tasks`, which holds the I/O task of each connection."""
        self._config = config
        self._url = url = urlsplit(config.url)
        self._url_address = Address(url.hostname or "", url.port or DEFAULT_PORT)
        self.database = url.path.strip("/") or "0"
        self._transports = TransportFactory(config, "redis.url")
        self._tasks = tasks
        self._is_closed = False
        self._connections: set[Connection] = set()
        self._shared_connection = self.create_dedicated_connection()

    def set_credentials(self, config: RedisConfig) -> None:
        """Call it before the first connection. It applies to later connections."""
        url = urlsplit(config.url)
        user, password = (url.username, url.password) if url.password is not None else ("", url.username)
        self._transports.set_credentials(unquote(user or "") or None, unquote(password or "") or None)

    async def get_shared_connection(self, key: bytes) -> CommandExecutor:
        """Return the shared connection for the cluster slot of `key`. Never send a blocking command on it."""
        return await self._shared_connection.get()

    async def get_any_shared_connection(self) -> Connection:
        """Return a shared connection for commands without a key."""
        return await self._shared_connection.get()

    def create_dedicated_connection(self) -> LazyConnection[Connection]:
        """Return a connection to the only primary, for one caller. It is established on first use."""
        return LazyConnection(self._connect_to_primary, lambda connection: connection.is_open)

    async def connect(self, address: Address) -> Connection:
        """Return a new connection to `address`. `aclose` closes it, unless the caller has."""
        self._check_usable()
        transport = await self._open_transport(address)
        connection = Connection(transport, address, self._tasks, self._abort_connections)
        self._connections = {connection, *(other for other in self._connections if other.is_open)}
        try:
            self._check_usable()
            await self._check_server_mode(connection)
            await _load_server_limits(connection)
            self._check_usable()
        except BaseException:
            await connection.aclose()
            raise
        return connection

    async def aclose(self) -> None:
        """Close all connections. A connect that is in progress, or that starts later, fails."""
        self._is_closed = True
        try:
            await gather_or_cancel(connection.aclose() for connection in self._connections)
        finally:
            await self._tasks.cancel()

    async def _connect_to_primary(self) -> Connection:
        return await self.connect(self._url_address)

    def _abort_connections(self, address: Address, reason: str) -> None:
        """Fail every connection to `address`, including blocked reads and the Pub/Sub subscriber."""
        for connection in self._connections:
            if connection.address == address:
                connection.abort(reason)

    def _check_usable(self) -> None:
        if not self.database.isdecimal() or self._url.query or self._url.fragment:
            raise NonRetryableBrokerError(
                "redis.url must end after the port, or after a database number such as /0"
            )
        if self._is_closed:
            raise BrokerConnectionError("the connection to Redis was closed")

    async def _open_transport(self, address: Address) -> redis.asyncio.Connection:
        server = f"Redis at {address}"
        try:
            transport = self._transports.create_transport(address, int(self.database), CONNECT_TIMEOUT)
            await transport.connect()  # type: ignore[no-untyped-call]
            await _send_ping(transport)
        except (exceptions.RedisError, OSError) as error:
            for prefix, hint in _HINTS_BY_SELECT_ERROR.items():
                if str(error).startswith(prefix):
                    raise NonRetryableBrokerError(f"{server}: {hint}") from None
            raise self._transports.translate_error(error, server, CONNECT_TIMEOUT) from None
        disable_socket_timeout(transport)  # The connection's ping loop detects an unresponsive server.
        return transport

    async def _check_server_mode(self, connection: Connection) -> None:
        """Compare the server's mode and role with the config. Unlike INFO, HELLO needs no ACL permission."""
        try:
            response = await connection.call("HELLO")
        except BrokerConnectionError:
            raise
        except BrokerError:
            return  # A proxy may not implement HELLO.
        properties = dict(zip(response[::2], response[1::2], strict=True))
        server, mode = f"Redis at {connection.address}", properties.get(b"mode")
        if mode == b"sentinel":
            raise NonRetryableBrokerError(f"{server}: {_SENTINEL_HINT}")
        if mode == b"cluster" and not self._config.cluster:
            # Not an error until a MOVED response: the node serves the streams in its own slots.
            connection.server.warnings.append(
                f"{CLUSTER_HINT}, or a failover or a slot migration stops delivery"
            )
        if self._config.sentinel and properties.get(b"role") == b"replica":
            raise BrokerConnectionError(f"{server} is a replica, but the sentinels report it as the primary")


async def _send_ping(transport: redis.asyncio.Connection) -> None:
    """Raise if Redis requires a password or is still loading, which only a command's response shows."""
    try:
        await transport.send_command("PING")
        await transport.read_response()
    except BaseException:
        await transport.disconnect(nowait=True)
        raise


async def _load_server_limits(connection: Connection) -> None:
    """Set `max_value_bytes` and `warnings` of `connection.server` from the server's configuration."""
    response = []
    with suppress(BrokerError):  # Hosted servers and restrictive ACLs deny CONFIG.
        response = await connection.call(
            "CONFIG", "GET", "proto-max-bulk-len", "maxmemory", "maxmemory-policy"
        )
    parameters = dict(zip(response[::2], response[1::2], strict=True))
    if not parameters:
        with suppress(BrokerError):
            lines = (await connection.call("INFO", "memory")).replace(b"_", b"-").splitlines()
            parameters = dict(line.split(b":", 1) for line in lines if b":" in line)
    connection.server.max_value_bytes = int(parameters.get(b"proto-max-bulk-len", DEFAULT_MAX_VALUE_BYTES))
    eviction_policy = parameters.get(b"maxmemory-policy", b"").decode()
    if int(parameters.get(b"maxmemory", 0)) and eviction_policy.startswith("allkeys"):
        connection.server.warnings.append(
            f"maxmemory-policy {eviction_policy} lets a full Redis evict whole streams: set it to noeviction"
        )
