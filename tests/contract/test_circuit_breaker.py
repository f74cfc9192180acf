"""While the endpoint is down shf sends only probes, which do not count as attempts."""

import itertools

import pytest

from tests.harness import HANG, RESET, Response, generate_payloads, holds_for_duration, wait_until


def test_backlog_survives_outage_and_slow_start_does_not_overload_endpoint(system, endpoint):
    endpoint.respond = 503
    bodies = system.publish(generate_payloads(2000))
    daemon = system.start(retry={"max_attempts": 3})

    daemon.wait_for_log("endpoint down")
    assert holds_for_duration(lambda: len(endpoint.requests) < 150, 2)
    outage_request_count = len(endpoint.requests)
    endpoint.respond = lambda _: 503 if endpoint.in_flight > 10 else Response(delay=0.005)

    system.wait_until_finished(timeout=90)
    assert sorted(endpoint.delivered) == bodies
    assert {request.status for request in endpoint.requests[outage_request_count:][:10]} == {200}, (
        "no slow start"
    )
    assert len(endpoint.requests) - outage_request_count < len(bodies) * 1.5, (
        "slow start never reduced the concurrency"
    )
    assert daemon.get_logs("endpoint back")
    assert len(daemon.get_logs()) < 100


@pytest.mark.parametrize("fault", ["refused", "reset", "timeout", "429, 502 and 504"])
@pytest.mark.worker_policy
def test_outage_failures_do_not_count_as_attempts(system, endpoint, fault):
    if fault == "refused":
        endpoint.stop()
    statuses = itertools.cycle([429, 502, 504])
    endpoint.respond = {"reset": RESET, "timeout": HANG}.get(fault, lambda _: next(statuses))
    bodies = system.publish(generate_payloads(30))
    daemon = system.start(timeout="500ms", retry={"max_attempts": 2, "initial": "20ms"})

    daemon.wait_for_log("endpoint down")
    assert holds_for_duration(lambda: system.unfinished_count >= len(bodies), 1)
    endpoint.respond = 200
    endpoint.start()

    daemon.wait_for_log("endpoint back")
    system.wait_until_finished()
    assert sorted(set(endpoint.delivered)) == bodies


def test_bad_messages_do_not_keep_circuit_open_for_healthy_endpoint(system, endpoint):
    endpoint.respond = lambda request: 503 if request.body.startswith(b"bad") else 200
    system.publish(generate_payloads(8, "bad"))
    daemon = system.start(retry={"schedule": ["1h"]})
    daemon.wait_for_log("endpoint down")

    good_bodies = system.publish(generate_payloads(50, "good"))

    wait_until(lambda: sorted(endpoint.delivered) == good_bodies)
    assert daemon.get_logs("endpoint back")


@pytest.mark.worker_policy
def test_dead_letter_status_does_not_open_circuit(system, endpoint):
    endpoint.respond = 503
    bodies = system.publish(generate_payloads(20))

    process = system.drain(dead_letter={"on_status": [503]})

    assert sorted(endpoint.bodies) == bodies
    assert not process.get_logs("endpoint down")


@pytest.mark.parametrize("count", [2, 6], ids=["below failure threshold", "above failure threshold"])
@pytest.mark.worker_policy
def test_messages_that_always_time_out_become_dead_letters_after_max_wait(system, endpoint, count):
    endpoint.respond = HANG
    system.publish(generate_payloads(count))

    system.drain(timeout="200ms", retry={"max_attempts": 2}, outage={"max_wait": "1s"})

    assert [dead_letter["status"] for dead_letter in system.list_dead_letters()] == [None] * count
