"""shf itself causes no duplicates: a message's lease never expires, however long the message waits."""

import pytest

from tests.harness import HANG, Response, generate_payloads, holds_for_duration

pytestmark = pytest.mark.every_broker


def test_messages_buffered_behind_slow_endpoint_are_sent_once(system, endpoint):
    endpoint.respond = Response(delay=1.2)
    bodies = system.publish(generate_payloads(6))

    system.drain(concurrency=2, lease="2s")

    assert sorted(endpoint.bodies) == bodies


def test_large_backlog_behind_low_rate_limit_is_sent_once(system, endpoint):
    bodies = system.publish(generate_payloads(2000))
    daemon = system.start(rate_limit="2/1s", lease="2s")
    endpoint.wait_for_requests(7)  # takes longer than the lease
    daemon.stop()

    system.drain(rate_limit="none", lease="2s")

    assert sorted(endpoint.bodies) == bodies


def test_request_longer_than_lease_is_not_sent_by_other_replica(system, endpoint):
    endpoint.respond = HANG
    system.start(lease="2s", timeout="1m")
    system.start()

    system.publish([b"slow"])
    endpoint.wait_for_requests(1)
    assert holds_for_duration(lambda: len(endpoint.requests) == 1, 4.5)

    endpoint.release()
    system.wait_until_finished()
    assert endpoint.bodies == [b"slow"]


def test_replicas_share_messages_without_duplicates(system, endpoint):
    endpoint.respond = HANG
    system.start(concurrency=3, timeout="1m")
    system.start()

    bodies = system.publish(generate_payloads(500))
    endpoint.wait_for_requests(6)  # exceeds the concurrency of one replica
    endpoint.release()

    system.wait_until_finished()
    assert sorted(endpoint.bodies) == bodies
