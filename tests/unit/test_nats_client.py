"""The overrides of nats-py's internals in shf.brokers.nats.client."""

import asyncio
import hashlib
import inspect
import itertools
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from nats.aio.client import Client
from nats.aio.transport import TcpTransport
from nats.protocol.parser import Parser

from shf.brokers.nats.client import RawClient

tokens = st.binary(min_size=1, max_size=8).filter(lambda token: not set(token) & set(b" \t\r\n"))
bodies = st.binary(max_size=20) | st.just(b"\r\nMSG a 1 0\r\n\r\n")
messages = st.tuples(
    tokens, st.just(b"") | tokens, st.sampled_from([b"", b"NATS/1.0\r\nA: b\r\n\r\n"]), bodies
)


def encode_frame(subject, reply_subject, headers, payload):
    sizes = [len(headers), len(headers + payload)] if headers else [len(payload)]
    fields = [b"HMSG" if headers else b"MSG", subject, b"1", reply_subject, *(b"%d" % size for size in sizes)]
    return b" ".join(filter(None, fields)) + b"\r\n" + headers + payload + b"\r\n+OK\r\n"


@given(st.lists(messages, max_size=5), st.sets(st.integers(0, 300)))
def test_parser_returns_complete_messages_for_any_read_boundaries(sent_messages, split_offsets):
    stream = b"".join(encode_frame(*message) for message in sent_messages)
    client, received_messages = RawClient(), []
    client.listeners[b"1"] = lambda *message: received_messages.append(message)

    async def parse_chunks():
        for start, end in itertools.pairwise([0, *sorted(split_offsets), None]):
            await client._ps.parse(stream[start:end])

    asyncio.run(parse_chunks())
    assert received_messages == sent_messages


@pytest.mark.parametrize(
    ("function", "expected_hash"),
    [
        (Client.ssl_context.fget, "9596cfe2fcec"),
        (Client._connect_to_server, "ddaef33d4ab4"),
        (Client._process_err, "69489911cdd9"),
        (Client._process_info, "d14b5565658c"),
        (Client._process_pong, "64c8c82477c2"),
        (Client._send_ping, "d57b2f820443"),
        (Client._read_loop, "b44b9401f436"),
        (Parser.__init__, "2c12c26af28f"),
        (Parser.reset, "0f304f3f8691"),
        (Parser.parse, "7d6165f1766c"),
        (TcpTransport.write, "70127868971b"),
    ],
)
def test_overridden_library_code_is_unchanged(function, expected_hash):
    """After a failure, compare the new library code with RawClient, and then update `expected_hash`."""
    assert hashlib.sha256(inspect.getsource(function).encode()).hexdigest()[:12] == expected_hash


def test_websocket_library_is_not_imported_without_websocket_url():
    script = "import sys, shf.brokers.nats; sys.exit('websockets' in sys.modules)"

    subprocess.run([sys.executable, "-c", script], check=True)


def test_library_still_uses_overridden_attributes():
    client = Client()

    assert type(client._ps) is Parser
    assert client._ps.nc is client
    assert client._transport is None
    assert (client._pongs, client._server_info, client._transport_encrypted) == ([], {}, False)
    assert "self._transport = TcpTransport()" in inspect.getsource(Client)
    assert "self.ssl_context" in inspect.getsource(Client._process_connect_init)


def test_overrides_add_no_attribute_that_library_defines():
    for name in ("listeners", "write", "fatal_error", "expect_pong", "server_info", "server_version"):
        assert not hasattr(Client(), name)
    for name in ("_chunks", "_missing_bytes"):
        assert not hasattr(Parser(), name)
