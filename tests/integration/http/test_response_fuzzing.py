"""Seeded responses, split and truncated at every byte, on a connection without a socket."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from shf.core.models import ErrorKind, Message
from shf.core.url import parse_url
from shf.http.request import Endpoint, Request
from shf.http.transport.base import TransportError
from shf.http.transport.http1 import Http1Connection
from shf.http.transport.timeouts import TimeoutQueue

REQUEST = Request(
    Endpoint("POST", parse_url("http://127.0.0.1:1/"), "127.0.0.1:1", ()),
    [],
    b"order",
    Message("orders", b"order", (), "1", None, "key", 1),
)
SEEDS = range(40)
NEXT_RESPONSE = b"HTTP/1.1 299 Next\r\nContent-Length: 4\r\n\r\nnext"


def create_connection():
    transport = SimpleNamespace(
        write=len, is_closing=lambda: False, get_write_buffer_size=lambda: 0, set_write_buffer_limits=int
    )
    stream = SimpleNamespace(
        transport=transport, tcp_transport=transport, unacked_bytes_at_eof=0, set_protocol=id, close=tuple
    )
    return Http1Connection(stream, TimeoutQueue(3600), 1000)


def generate_response(seed):
    """Return a valid response, with its status, its body, and the offset at which the status ends."""
    generator = random.Random(seed)
    status = generator.choice([200, 201, 204, 304, 404, 503])
    # The body looks like a response, which must never be taken for one.
    body = (
        b""
        if status in (204, 304)
        else b"HTTP/1.1 500 No\r\n\r\n" + generator.randbytes(generator.randrange(9))
    )
    interim = generator.choices(
        [b"HTTP/1.1 100 Continue\r\n\r\n", b"HTTP/1.1 103 H\r\nLink: a\r\n\r\n"], k=seed % 3
    )
    start = b"".join(interim) + b"HTTP/1.1 %d" % status
    lines = [
        start + generator.choice([b"", b" Reason"]),
        generator.choice([b"A: b", b"A: b\r\n c", b"A: \xff"]),
    ]
    if not body:
        encoded_body = b""
    elif generator.random() < 0.5:
        lines.append(b"Content-Length: %d" % len(body))
        encoded_body = body
    else:
        lines.append(b"Transfer-Encoding: chunked")
        encoded_body = b"3;a=b\r\n%b\r\n%x\r\n%b\r\n0\r\nT: v\r\n\r\n" % (body[:3], len(body) - 3, body[3:])
    data = generator.choice([b"\r\n", b"\n"]).join([*lines, b"", encoded_body])
    return data, status, body, len(start)


def exchange(connection, chunks, *, close=False):
    """Return the (status, body, is_body_valid) or the error kind. It must be known once `chunks` are fed."""
    future = connection.send(REQUEST)
    for chunk in filter(None, chunks):
        connection.data_received(chunk)
    if close:
        connection.connection_lost(None)
    try:
        response = future.result()
    except TransportError as error:
        return error.kind
    return response.status, response.body, response.is_body_valid


def assert_next_request_gets_its_own_response(connection):
    if connection.is_reusable:
        assert exchange(connection, [NEXT_RESPONSE]) == (299, b"next", True)


@pytest.fixture(autouse=True)
def running_loop():
    loop = asyncio.new_event_loop()
    loop.call_soon = lambda callback, *arguments: callback(*arguments)  # The loop never runs.
    asyncio._set_running_loop(loop)
    yield
    asyncio._set_running_loop(None)
    loop.close()


@pytest.mark.parametrize("seed", SEEDS)
def test_split_response_gives_the_same_result_and_keeps_the_connection(seed):
    data, status, body, _ = generate_response(seed)
    connection = create_connection()
    splits = [[data[:offset], data[offset:]] for offset in range(len(data))]

    for chunks in [*splits, [bytes([byte]) for byte in data]]:
        assert exchange(connection, chunks) == (status, body, True)
        assert connection.is_reusable
        assert_next_request_gets_its_own_response(connection)


@pytest.mark.parametrize("seed", SEEDS)
def test_truncated_response_has_its_status_exactly_if_that_arrived(seed):
    data, status, _, status_end = generate_response(seed)

    for offset in range(len(data)):
        connection = create_connection()
        exchange(connection, [NEXT_RESPONSE])
        result = exchange(connection, [data[:offset]], close=True)
        assert not connection.is_reusable
        if offset < status_end:
            assert result is ErrorKind.CONNECTION_LOST
        else:
            assert (result[0], result[2]) == (status, False)


@pytest.mark.parametrize("seed", SEEDS)
def test_surplus_bytes_are_never_the_next_requests_response(seed):
    data, status, body, _ = generate_response(seed)
    surplus = b"HTTP/1.1 500 Surplus\r\nContent-Length: 0\r\n\r\n"

    for length in range(1, len(surplus) + 1):
        for chunks in [data + surplus[:length]], [data, surplus[:length]]:
            connection = create_connection()
            assert exchange(connection, chunks) == (status, body, True)
            assert not connection.is_reusable


@pytest.mark.parametrize("seed", SEEDS)
def test_corrupted_response_ends_its_request_and_no_other(seed):
    data, *_ = generate_response(seed)
    generator = random.Random(seed)

    for offset in range(len(data)):
        connection = create_connection()
        future = connection.send(REQUEST)
        connection.data_received(data[:offset] + generator.randbytes(1) + data[offset + 1 :])
        if not future.done():
            connection.connection_lost(None)
        assert isinstance(future.exception(), TransportError | None)
        assert_next_request_gets_its_own_response(connection)
