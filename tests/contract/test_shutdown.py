"""A graceful shutdown completes the requests in flight, requeues the rest, and counts no attempt."""

import signal

import pytest

from tests.harness import HANG, Proxy, Response, generate_payloads, holds_for_duration

pytestmark = pytest.mark.every_broker


@pytest.mark.parametrize(
    "signal_number",
    [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.worker_policy)],
    ids=lambda signal_number: signal_number.name,
)
def test_shutdown_completes_and_acks_requests_in_flight_and_starts_no_more(system, endpoint, signal_number):
    endpoint.respond = HANG
    system.publish(generate_payloads(20))
    daemon = system.start(concurrency=4, timeout="1m")
    endpoint.wait_for_requests(4)

    daemon.begin_stop(signal_number)
    assert holds_for_duration(lambda: daemon.is_running, 0.5)
    endpoint.release()

    assert daemon.wait() == 0
    assert daemon.get_logs("stopped")
    assert len(endpoint.delivered) == len(endpoint.requests) == 4
    system.wait_until_unfinished(16)


def test_shutdown_with_backlog_causes_no_duplicate_or_dead_letter(system, endpoint):
    endpoint.respond = Response(delay=0.1)
    bodies = system.publish(generate_payloads(100))
    # With this lease, the drain finishes in time only if the shutdown requeued the prefetched messages.
    daemon = system.start(concurrency=4, lease="10m", retry={"max_attempts": 1})
    endpoint.wait_for_requests(10)
    daemon.stop()

    endpoint.respond = 200
    system.drain()

    assert sorted(endpoint.bodies) == bodies
    assert system.list_dead_letters() == []


def test_request_exceeding_grace_period_is_requeued_and_not_dead_lettered(system, endpoint):
    endpoint.respond = HANG
    system.publish([b"slow"])
    system.forwarder["shutdown_grace"] = "300ms"
    daemon = system.start(timeout="10m", lease="10m", retry={"max_attempts": 1})
    endpoint.wait_for_requests(1)
    daemon.stop()

    endpoint.respond = 200
    system.drain()

    assert endpoint.delivered == [b"slow"]


@pytest.mark.worker_policy
def test_second_signal_exits_immediately(system, endpoint):
    endpoint.respond = HANG
    system.publish([b"slow"])
    system.forwarder["shutdown_grace"] = "10m"
    daemon = system.start(timeout="10m")
    endpoint.wait_for_requests(1)

    daemon.begin_stop()
    daemon.send_signal(signal.SIGTERM)

    daemon.wait()
    system.wait_until_unfinished(1)


def test_shutdown_does_not_wait_for_unreachable_broker(system, enter_context):
    proxy = enter_context(Proxy(system.broker.ports[0]))
    system.forwarder = system.broker.build_config([proxy.port])
    system.forwarder["shutdown_grace"] = "1s"
    daemon = system.start()
    proxy.stop()
    daemon.wait_for_log("broker unreachable")

    daemon.stop()

    assert daemon.get_logs("stopped")
