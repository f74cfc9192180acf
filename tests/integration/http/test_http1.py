"""What an HTTP/1.1 request looks like, and which responses are accepted."""

import asyncio
import random
import threading
import time
from dataclasses import replace

import pytest

from shf.core.models import ErrorKind, Message
from shf.http.transport.base import MAX_HEAD_BYTES
from tests.harness import Response
from tests.harness.raw_server import OK_RESPONSE, respond_always

STATUS_LINE = b"HTTP/1.1 200 OK\r\n"
LARGE_PAYLOAD = random.Random(1).randbytes(6_000_000)
MESSAGE = Message("orders", b"order", (), "1", None, "key", 1)


def test_empty_payload_has_content_length_and_configured_names_keep_their_case(nats_system, endpoint):
    endpoint.respond = lambda request: 200 if "content-length" in request.headers else 411
    nats_system.publish([b""], {"x-tenantid": "7", "content-type": "text/xml"})

    nats_system.drain(headers=["SOAPAction: submit", "X-TenantID"])

    (request,) = endpoint.requests
    assert set(request.head.split(b"\r\n")) >= {
        b"Content-Length: 0",
        b"SOAPAction: submit",
        b"X-TenantID: 7",
        b"Content-Type: text/xml",
        b"Shf-Attempt: 1",
    }


@pytest.mark.parametrize(
    "headers",
    [{"X-Folded": "a\r\n b"}, {"X Spaced": "a"}, {f"X-{index}": "a" for index in range(110)}],
    ids=["folded", "space in name", "110 headers"],
)
def test_healthy_status_with_untidy_headers_is_acked(nats_system, endpoint, headers):
    endpoint.respond = Response(200, b"accepted", headers)
    nats_system.publish([b"first", b"second"])

    nats_system.drain(concurrency=1)

    assert endpoint.bodies == [b"first", b"second"]


def test_chunked_body_with_a_content_length_is_read(connect):
    headers = b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n"
    _, sender = connect(respond_always(STATUS_LINE + headers + b"2\r\nok\r\n0\r\n\r\n"))

    assert sender.send().response.body == b"ok"


def test_redirect_is_not_followed_and_its_location_is_logged_redacted(nats_system, endpoint):
    endpoint.respond = Response(308, headers={"Location": "/v2/A1b2C3d4E5f6G7h8I9?token=s3cret#s3cret"})
    nats_system.publish([b"order"])

    location = nats_system.start().wait_for_log("delivery failed")["location"]

    assert location == f"http://127.0.0.1:{endpoint.port}/v2/***?***"
    assert {request.path for request in endpoint.requests} == {"/hook"}


def test_headers_replace_the_defaults_instead_of_repeating_them(endpoint, open_sender):
    url = endpoint.url.replace("//", "//us%40er:p%C3%A4ss@")
    sender = open_sender(url, headers=["host: api.test", "user-agent: custom", "Accept"])

    sender.send(headers=[("accept", "text/xml")])
    sender.send()

    first, second = (request.headers for request in endpoint.requests)
    assert (first["host"], first["user-agent"], first["accept"]) == ("api.test", "custom", "text/xml")
    assert (second["accept"], second["authorization"]) == ("*/*", "Basic dXNAZXI6cMOkc3M=")


@pytest.mark.parametrize("header", [("A", "b\r\nC: d"), ("A", "b\nC: d"), ("A", "b\rc"), ("A: b\r\nC", "d")])
def test_line_break_that_escaped_encoding_is_never_sent(endpoint, open_sender, header):
    sender = open_sender(endpoint.url)

    result = sender.run(sender.send_request(replace(sender.build_request(MESSAGE), headers=[header])))

    assert result.error_kind is ErrorKind.INVALID_REQUEST
    assert (sender.send().status, len(endpoint.requests)) == (200, 1)


def test_head_response_ends_at_its_headers(connect):
    requests = []
    _, sender = connect(respond_always(STATUS_LINE + b"Content-Length: 99\r\n\r\n", requests), timeout="30s")
    request = sender.build_request(MESSAGE)
    request = replace(request, endpoint=replace(request.endpoint, method="HEAD"), body=b"")

    results = [sender.run(sender.send_request(request)) for _ in range(2)]

    assert [(result.status, result.response.body) for result in results] == [(200, b"")] * 2
    assert b"content-length" not in requests[0][0].lower()


def test_rejection_before_the_body_is_read_gives_its_status(connect):
    def reject(connection):
        connection.read_head()
        connection.write(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")

    _, sender = connect(reject)

    assert [str(sender.send(LARGE_PAYLOAD)) for _ in range(20)] == ["status 413"] * 20


def test_rejection_before_a_large_body_is_read_matches_dead_letter_on_status(nats_system, start_server):
    def reject(connection):
        connection.read_head()
        connection.write(b"HTTP/1.1 413 Too Large\r\nConnection: close\r\n\r\n")

    server = start_server(reject)
    nats_system.publish([bytes([index]) * 900_000 for index in range(10)])

    nats_system.drain(endpoint=server.url, dead_letter={"on_status": [413]})

    assert [dead_letter["status"] for dead_letter in nats_system.list_dead_letters()] == [413] * 10
    assert server.connection_count == 10


def test_acceptance_before_the_body_is_read_does_not_truncate_the_body(connect):
    bodies = []

    def accept_early(connection):
        while head := connection.read_head():
            connection.write(OK_RESPONSE)
            bodies.append(connection.read_body(head))

    server, sender = connect(accept_early)

    assert [sender.send(LARGE_PAYLOAD).status for _ in range(3)] == [200] * 3
    sender.run_until(lambda: len(bodies) == 3)
    assert (set(bodies) == {LARGE_PAYLOAD}, server.connection_count) == (True, 1)


@pytest.mark.parametrize(
    ("start", "repeated", "expected"),
    [
        (STATUS_LINE, b"X-Endless: header\r\n", "status 200"),
        (STATUS_LINE + b"\r\n", b"body", "status 200"),
        (
            b"",
            b"HTTP/1.1 102 Processing\r\n\r\n",
            f"connection lost: no final status in {MAX_HEAD_BYTES:,} bytes",
        ),
    ],
    ids=["headers", "body", "interim responses"],
)
def test_endless_response_ends_before_the_timeout(connect, start, repeated, expected):
    def respond(connection):
        connection.read_request()
        connection.write(start)
        while True:
            connection.write(repeated * 1000)

    _, sender = connect(respond, timeout="1h")

    assert str(sender.send()) == expected


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (b"", "timeout: no response in 0.2s"),
        (b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 20", "timeout: no response in 0.2s"),
        (STATUS_LINE + b"Content-", "status 200"),
        (STATUS_LINE + b"Content-Length: 9\r\n\r\nhalf", "status 200"),
    ],
)
def test_stalled_response_is_a_timeout_only_without_a_final_status(connect, response, expected):
    server, sender = connect(respond_always(response), timeout="200ms", **{"connect-timeout": "30s"})

    results = [sender.send(), sender.send()]

    assert [(str(result), result.response) for result in results] == [(expected, None)] * 2
    assert server.connection_count == 2


def test_invalid_response_on_a_reused_connection_does_not_inherit_the_previous_status(connect):
    def respond(connection):
        for response in OK_RESPONSE, b"SSH-2.0\r\n":
            connection.read_request()
            connection.write(response)

    _, sender = connect(respond)

    assert [str(sender.send()) for _ in range(2)] == [
        "status 200",
        "connection lost: the response is not valid HTTP",
    ]


def test_response_that_arrived_while_the_process_was_suspended_is_not_a_timeout(connect):
    has_request, may_respond = threading.Event(), threading.Event()

    def respond(connection):
        connection.read_request()
        has_request.set()
        may_respond.wait()
        connection.write(OK_RESPONSE)

    _, sender = connect(respond, timeout="1s", **{"connect-timeout": "30s"})

    async def send_and_block():
        task = asyncio.create_task(sender.send_async())
        await asyncio.to_thread(has_request.wait)
        may_respond.set()
        time.sleep(1.2)  # noqa: ASYNC251
        return await task

    assert sender.run(send_and_block()).status == 200
