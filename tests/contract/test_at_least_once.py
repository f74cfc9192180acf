"""A message is acked only after a healthy status, or after its dead letter is stored."""

import pytest

from tests.harness import HANG, generate_payloads, holds_for_duration

pytestmark = pytest.mark.every_broker


def test_message_is_retried_indefinitely_by_default(system, endpoint):
    endpoint.respond = 400
    system.publish([b"order"])
    system.start(retry={"backoff": "fixed", "initial": "20ms"})

    endpoint.wait_for_requests(25)  # exceeds every broker's default delivery limit
    system.wait_until_unfinished(1)  # a retry can briefly be in two queues

    endpoint.respond = 200
    system.wait_until_finished()
    assert endpoint.delivered == [b"order"]


def test_crash_loses_nothing_and_repeats_only_requests_in_flight(system, endpoint):
    endpoint.respond = lambda request: 200 if len(endpoint.requests) < 100 else HANG
    bodies = system.publish(generate_payloads(300))
    daemon = system.start(concurrency=8, lease="2s", timeout="1m")
    endpoint.wait_for_requests(108)
    system.wait_until_unfinished(200)
    in_flight = {request.body: request.idempotency_key for request in endpoint.requests[100:]}

    daemon.kill()
    endpoint.respond = 200
    system.drain()

    assert sorted(endpoint.delivered) == bodies
    assert {
        request.body: request.idempotency_key for request in endpoint.requests if request.occurrence > 1
    } == in_flight


def test_message_stays_unacked_while_dead_letter_cannot_be_stored(system, endpoint):
    endpoint.respond = 400
    daemon = system.start(dead_letter={"on_status": [400]})

    with system.broker.reject_dead_letters(system.subject):
        system.publish([b"invalid"])
        daemon.wait_for_log("dead-letter store refuses")
        assert holds_for_duration(lambda: system.unfinished_count == 1, 1)

    system.wait_until_finished(timeout=60)
    assert [dead_letter["status"] for dead_letter in system.list_dead_letters()] == [400]
