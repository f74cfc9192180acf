"""All writes to redis-py's undocumented attributes. tests/integration/redis/test_overrides.py checks them."""

import ssl

from redis.asyncio import Connection, SSLConnection


def set_ssl_context(connection: SSLConnection, context: ssl.SSLContext) -> None:
    """Make `connection` use `context`. redis-py's context would trust the system's CAs besides `ca-file`."""
    connection.ssl_context.context = context


def disable_socket_timeout(connection: Connection) -> None:
    """Remove the read and write timeout of an established connection."""
    connection.socket_timeout = None
