"""These tests fail if redis-py stops using an attribute that overrides.py sets."""

import asyncio
import ssl

import pytest
import redis.asyncio

from shf.brokers.redis.overrides import disable_socket_timeout, set_ssl_context
from tests.harness.ports import HOST


def test_ssl_connection_uses_assigned_context():
    connection, context = redis.asyncio.SSLConnection(host=HOST, port=1), ssl.create_default_context()

    set_ssl_context(connection, context)

    assert connection._connection_arguments()["ssl"] is context


async def test_disabling_socket_timeout_allows_longer_blocking_read(system):
    connection = redis.asyncio.Connection(host=HOST, port=system.broker.port, protocol=2, socket_timeout=1)

    async def read_blocking():
        await connection.send_command("XREAD", "BLOCK", 2000, "STREAMS", "empty", "$")
        return await connection.read_response()

    async with asyncio.timeout(60):
        with pytest.raises(redis.TimeoutError):
            await read_blocking()
        await connection.connect()
        disable_socket_timeout(connection)
        assert await read_blocking() is None
        await connection.disconnect()
