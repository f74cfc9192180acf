"""HTTP/2: GOAWAY, stream limits, refused streams, and requests that end their connection."""

import asyncio
import hashlib
from collections import Counter

import pytest

from benchmarks.nginx import Nginx
from shf.core.models import ErrorKind
from shf.http.transport.pool import MAX_NEW_CONNECTION_REJECTIONS
from tests.harness import generate_payloads, wait_until
from tests.harness.ports import HOST
from tests.harness.raw_server import OK_RESPONSE, respond_always
from tests.harness.receivers import Receiver
from tests.harness.sender import MAX_RESPONSE_BYTES


@pytest.fixture
def start_nginx(enter_context, tmp_path):
    """A function that starts nginx with `directives`, and returns it with the settings to reach it."""

    def start(directives):
        nginx = enter_context(Nginx(tmp_path / "nginx", directives))
        url = nginx.get_url("/recorded", secure=True)
        return nginx, {"endpoint": url, "http2": True, "tls": {"ca_file": nginx.ca_file}}

    return start


@pytest.fixture
def receiver(enter_context, ca, tmp_path):
    ca.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(pem_file := tmp_path / "node.pem")
    return enter_context(Receiver("node", tmp_path, pem_file))


@pytest.fixture
def open_http2_sender(open_sender, ca):
    def open_with(url, **settings):
        settings = {"headers": ["X-Fault"], "connect-timeout": "30s"} | settings
        return open_sender(url, http2=True, tls={"ca-file": str(ca.path)}, **settings)

    return open_with


@pytest.mark.parametrize("settings", [{"retry": {"max_attempts": 1}}, {"strategy": "fire-forget"}], ids=str)
def test_streams_above_goaway_are_resent_without_a_failure(nats_system, start_nginx, settings):
    nginx, nginx_settings = start_nginx("keepalive_requests 20;")
    nats_system.publish(generate_payloads(1000))

    daemon = nats_system.drain(**nginx_settings, **settings)

    wait_until(lambda: len(nginx.read_request_log()) >= 1000)
    assert Counter(Counter(key for _, key in nginx.read_request_log()).values()) == {1: 1000}
    assert [log for log in daemon.get_logs() if log["level"] != "info"] == []


def test_stream_limit_opens_more_connections(nats_system, start_nginx):
    nginx, settings = start_nginx("http2_max_concurrent_streams 4; keepalive_requests 10000;")
    nats_system.publish(generate_payloads(2000))

    daemon = nats_system.drain(**settings, concurrency=32)

    assert 4 <= len({connection for connection, _ in nginx.read_request_log()}) <= 8
    assert not daemon.get_logs("delivery failed")


def test_oversized_header_duplicates_no_other_message(nats_system, start_nginx):
    nginx, settings = start_nginx("keepalive_requests 10000;")
    for index in range(3):
        nats_system.publish(generate_payloads(199, f"valid-{index}"))
        nats_system.publish([b"oversized"], {"X-Large": "{" * 14_000})

    nats_system.drain(**settings, headers=["X-Large"], retry={"max_attempts": 3}, outage="none")

    assert len(nats_system.list_dead_letters()) == 3
    assert Counter(Counter(key for _, key in nginx.read_request_log()).values()) == {1: 597}


def test_message_that_ended_a_connection_is_retried_on_its_own(nats_system, receiver, ca):
    settings = {"endpoint": f"{receiver.origin}/200", "http2": True, "tls": {"ca_file": ca.path}}
    daemon = nats_system.start(**settings, headers=["X-Fault"], outage="none", retry={"max": "100ms"})
    nats_system.publish([b"fatal"], {"X-Fault": "end-connection"})
    daemon.wait_for_log("delivery failed")

    def get_ports(*, is_fatal):
        requests = receiver.read_requests()
        return [
            request["port"] for request in requests if ("x-fault" in dict(request["headers"])) == is_fatal
        ]

    while len(get_ports(is_fatal=True)) < 5:
        nats_system.publish(generate_payloads(20))
        nats_system.wait_until_unfinished(1)

    assert set(get_ports(is_fatal=False)).isdisjoint(get_ports(is_fatal=True))


@pytest.mark.parametrize(
    ("fault", "error_kind", "request_count"),
    [
        ("refuse-on-first-connection", None, 2),
        ("refuse-always", ErrorKind.CONNECT, MAX_NEW_CONNECTION_REJECTIONS),
        ("reset", ErrorKind.CONNECTION_LOST, 1),
        ("end-connection", ErrorKind.CONNECTION_LOST, 1),
    ],
)
def test_only_a_refused_stream_is_resent(receiver, open_http2_sender, fault, error_kind, request_count):
    sender = open_http2_sender(f"{receiver.origin}/200")

    result = sender.send(headers=[("x-fault", fault)])

    assert (result.error_kind, len(receiver.read_requests())) == (error_kind, request_count)
    assert sender.send().status == 200


def test_timeout_replaces_the_connection_only_if_it_has_been_silent(receiver, open_http2_sender):
    sender = open_http2_sender(f"{receiver.origin}/200", timeout="1s")
    hang = [("x-fault", "hang")]

    async def send_hanging_and_healthy():
        return await asyncio.gather(sender.send_async(headers=hang), sender.send_async())

    results = [*sender.run(send_hanging_and_healthy()), sender.send(headers=hang), sender.send()]

    assert list(map(str, results)) == ["timeout: no response in 1s", "status 200"] * 2
    *old_ports, new_port = (request["port"] for request in receiver.read_requests())
    assert len(set(old_ports)) == 1
    assert new_port not in old_ports


def test_endless_body_is_cut_off_and_the_connection_is_kept(receiver, open_http2_sender):
    sender = open_http2_sender(f"{receiver.origin}/200", timeout="1h")

    results = [sender.send(headers=[("x-fault", "endless-body")]) for _ in range(8)]

    assert {(result.status, len(result.response.body)) for result in results} == {
        (200, MAX_RESPONSE_BYTES + 1)
    }
    assert len({request["port"] for request in receiver.read_requests()}) == 1


@pytest.mark.parametrize(("fault", "status"), [("accept-early", 202), ("echo", 200)])
def test_acceptance_before_the_body_is_read_does_not_truncate_the_body(
    receiver, open_http2_sender, fault, status
):
    sender, payload = open_http2_sender(f"{receiver.origin}/200", timeout="1h"), bytes(8_000_000)

    assert sender.send(payload, [("x-fault", fault)]).status == status

    (request,) = wait_until(receiver.read_requests)  # The sender's loop is not running.
    assert request["body_sha256"] == hashlib.sha256(payload).hexdigest()


def test_reload_does_not_reset_an_upload_that_was_accepted_early(receiver, open_http2_sender):
    sender, payload = open_http2_sender(f"{receiver.origin}/200", timeout="1h"), bytes(8_000_000)

    async def send_and_reload():
        await sender.send_async()
        task = asyncio.create_task(sender.send_async(payload, [("x-fault", "accept-early")]))
        await asyncio.sleep(0)
        sender.client.reconfigure([sender.subscription])
        return await task

    assert sender.run(send_and_reload()).status == 202

    wait_until(lambda: len(receiver.read_requests()) == 2)
    assert receiver.read_requests()[1]["body_sha256"] == hashlib.sha256(payload).hexdigest()


def test_rejection_before_the_body_is_read_ends_the_upload(receiver, open_http2_sender):
    sender = open_http2_sender(f"{receiver.origin}/200", timeout="1h")

    results = [sender.send(bytes(8_000_000), [("x-fault", "reject-early")]) for _ in range(20)]

    assert {result.status for result in results} == {413}

    async def count_tasks():
        return len(asyncio.all_tasks())

    assert sender.run(count_tasks()) < 10  # Those of one pool and one connection.


def test_large_response_header_and_padded_request_header_are_accepted(receiver, open_http2_sender):
    sender = open_http2_sender(f"{receiver.origin}/200")

    assert str(sender.send(headers=[("x-fault", " large-header\t")])) == "status 200"
    assert ["x-fault", "large-header"] in receiver.read_requests()[0]["headers"]


def test_configured_host_becomes_the_authority(receiver, open_http2_sender):
    sender = open_http2_sender(f"{receiver.origin}/200", headers=["Host: api.test"])

    assert sender.send().status == 200
    assert dict(receiver.read_requests()[0]["headers"])[":authority"] == "api.test"


def test_server_without_http2_gets_concurrent_http1_requests(
    start_server, create_server_context, open_http2_sender
):
    server = start_server(respond_always(OK_RESPONSE), tls=create_server_context())

    results = open_http2_sender(server.url).send_concurrently(generate_payloads(8))

    assert {result.status for result in results} == {200}
    assert server.connection_count > 1


def test_requests_that_wait_for_one_connection_share_its_failure(start_server, open_http2_sender):
    server = start_server(lambda connection: connection.wait_for_close())
    sender = open_http2_sender(server.url.replace("http:", "https:"), **{"connect-timeout": "300ms"})

    results = sender.send_concurrently(generate_payloads(20))

    assert set(map(str, results)) == {"connection failed: no connection in 0.3s"}
    assert server.connection_count == 1
