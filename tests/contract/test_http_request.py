"""What the endpoint receives, and which responses count as a delivery."""

import time

import pytest

from tests.harness import HANG, Response, generate_payloads, holds_for_duration, wait_until

pytestmark = pytest.mark.every_broker

TRACEPARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


def test_message_is_posted_with_metadata_headers(system, endpoint):
    start_ns = time.time_ns()
    system.publish([b"the same", b"the same"])
    end_ns = time.time_ns()

    system.drain(endpoint=f"{endpoint.url}?tenant=7", concurrency=1)

    first, second = endpoint.requests
    assert (first.method, first.path, first.body) == ("POST", "/hook?tenant=7", b"the same")
    assert (first.headers["stan-subject"], first.attempt) == (system.subject, 1)
    assert first.idempotency_key != second.idempotency_key
    if system.broker.has_sequence:
        assert first.headers["stan-sequence"] == first.headers["stan-seq"] != second.headers["stan-seq"]
        millisecond = 1_000_000  # the coarsest clock among the brokers
        assert start_ns - millisecond <= int(first.headers["stan-timestamp"]) <= end_ns


def test_empty_binary_and_maximum_size_payloads_arrive_unchanged(system, endpoint):
    max_size_body = bytes(range(256)) * (system.broker.max_payload // 256)
    bodies = system.publish([b"", b"\x00\xff\r\n\r\nPING\r\n", "déjà vu".encode("latin-1"), max_size_body])

    system.drain()

    assert sorted(endpoint.bodies) == sorted(bodies)


def test_only_safe_and_listed_message_headers_are_forwarded(system, endpoint):
    forwarded_headers = {
        "Content-Type": "application/json",
        "Content-Encoding": "identity",
        "traceparent": TRACEPARENT,
        "tracestate": "vendor=1",
        "baggage": "user=7",
        "ce-type": "order.created",
        "X-Tenant": "acme",
    }
    reserved_names = [
        "Authorization",
        "Host",
        "Idempotency-Key",
        "Shf-Attempt",
        "Stan-Subject",
        "Transfer-Encoding",
    ]
    system.publish(
        [b"{}"],
        forwarded_headers | dict.fromkeys([*reserved_names, "Content-Length", "X-Unlisted"], "forged"),
    )

    system.drain(headers=["Authorization: Bearer ours", "X-Tenant"])

    (request,) = endpoint.requests
    assert {name: request.headers.get(name.lower()) for name in forwarded_headers} == forwarded_headers
    assert request.headers["authorization"] == "Bearer ours"
    assert b"forged" not in request.head


@pytest.mark.worker_policy
def test_redirect_is_failure_and_is_not_followed(system, endpoint):
    endpoint.respond = lambda request: (
        200 if request.path == "/login" else Response(302, headers={"Location": "/login"})
    )
    system.publish([b"order"])

    daemon = system.start()

    assert {request.path for request in endpoint.wait_for_requests(2)} == {"/hook"}
    assert daemon.wait_for_log("delivery failed")["status"] == 302
    system.wait_until_unfinished(1)


def test_each_status_is_acked_retried_or_dead_lettered_as_configured(system, endpoint):
    endpoint.respond = lambda request: int(request.body) if request.occurrence < 3 else 200
    system.publish([b"204", b"400", b"409", b"422", b"503"])

    system.drain(healthy_status=["2xx", 409], dead_letter={"on_status": [400, 422]})

    assert sorted(endpoint.bodies) == [b"204", b"400", b"409", b"422", b"503", b"503", b"503"]
    assert sorted(
        (dead_letter["status"], dead_letter["attempts"]) for dead_letter in system.list_dead_letters()
    ) == [(400, 1), (422, 1)]


def test_fire_forget_acks_before_sending_and_does_not_retry(system, endpoint):
    endpoint.respond = HANG
    bodies = system.publish(generate_payloads(8))
    daemon = system.start(strategy="fire-forget", timeout="1m")

    endpoint.wait_for_requests(8)
    system.wait_until_finished()
    endpoint.release(503)

    assert daemon.wait_for_log("delivery failed")["status"] == 503
    assert holds_for_duration(lambda: sorted(endpoint.bodies) == bodies, 1.5)
    assert not daemon.get_logs("endpoint down")


def test_fire_forget_leaves_messages_in_broker_until_rate_limit_permits(system, endpoint):
    system.publish(generate_payloads(10))
    daemon = system.start(strategy="fire-forget", rate_limit="1/1h")

    wait_until(lambda: system.unfinished_count < 10)
    daemon.stop()

    assert (len(endpoint.requests), system.unfinished_count) == (1, 9)
