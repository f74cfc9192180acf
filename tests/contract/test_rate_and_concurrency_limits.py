"""Requests are evenly spaced under `rate-limit` and never exceed `concurrency`."""

import itertools
import statistics
import time
from email.utils import formatdate

import pytest

from tests.harness import (
    HANG,
    Endpoint,
    Response,
    SystemUnderTest,
    generate_payloads,
    holds_for_duration,
    wait_until,
)

TIMER_TOLERANCE = 0.03  # seconds that shf may run ahead of its schedule, to compensate for late timers


def assert_rate_limited(requests, start_time, interval, burst=1):
    # Measured from before the first request, since a busy machine can delay one but never send it early.
    for index, request in enumerate(requests[burst:], start=1):
        assert request.received_at - start_time >= index * interval - TIMER_TOLERANCE
    intervals = [
        later.received_at - earlier.received_at
        for earlier, later in itertools.pairwise(requests[burst - 1 :])
    ]
    assert statistics.median(intervals) >= interval / 2


def test_first_attempts_and_retries_share_evenly_spaced_rate(system, endpoint):
    endpoint.respond = lambda request: 500 if request.occurrence == 1 else 200
    system.start(rate_limit="20/1s")

    start_time = time.monotonic()
    system.publish(generate_payloads(15))

    assert_rate_limited(endpoint.wait_for_requests(30), start_time, interval=0.05)


@pytest.mark.worker_policy
def test_replays_are_rate_limited(system, endpoint):
    endpoint.respond = 400
    system.publish(generate_payloads(15))
    system.drain(dead_letter={"on_status": [400]})
    system.run_dead_command("replay", "--all")

    endpoint.respond = 200
    system.drain(dead_letter={"on_status": [400]}, rate_limit="10/1s")

    replays = endpoint.requests[15:]
    assert len(replays) == 15
    assert replays[-1].received_at - replays[0].received_at >= 0.7  # 1.4 s, unless the first was delayed


@pytest.mark.worker_policy
def test_burst_is_sent_immediately_and_not_exceeded(system, endpoint):
    system.publish(generate_payloads(10))

    system.start(rate_limit="1/1h", burst=4)

    endpoint.wait_for_requests(4)
    assert holds_for_duration(lambda: len(endpoint.requests) == 4, 0.5)


def test_concurrency_is_per_subscription_and_changes_after_restart(system, shf, enter_context):
    other_system = SystemUnderTest(system.broker, enter_context(Endpoint()), shf)
    bodies = system.publish(generate_payloads(60))
    other_system.publish(bodies)

    def run_with_concurrency(concurrency):
        """Let each subscription reach its concurrency once, and complete only those requests."""
        system.endpoint.respond = other_system.endpoint.respond = HANG
        daemon = system.start(
            system.build_subscription(concurrency=concurrency, timeout="1m"),
            other_system.build_subscription(concurrency=20, timeout="1m", name="other"),
        )
        wait_until(lambda: system.endpoint.in_flight >= concurrency and other_system.endpoint.in_flight >= 20)
        assert holds_for_duration(
            lambda: (system.endpoint.in_flight, other_system.endpoint.in_flight) == (concurrency, 20), 0.3
        )
        daemon.begin_stop()
        system.endpoint.release()
        other_system.endpoint.release()
        assert daemon.wait() == 0

    run_with_concurrency(concurrency=1)
    run_with_concurrency(concurrency=5)

    assert (system.endpoint.peak_concurrency, other_system.endpoint.peak_concurrency) == (5, 20)
    assert len(set(system.endpoint.bodies)) == len(system.endpoint.bodies) == 6


@pytest.mark.parametrize(
    ("status", "get_retry_after", "min_delay"),
    [
        pytest.param(429, lambda: "1", 1, id="seconds"),
        pytest.param(503, lambda: formatdate(time.time() + 2.5, usegmt=True), 1, id="date"),
        pytest.param(429, lambda: "9" * 30, 1.5, id="huge, so capped"),
        pytest.param(429, lambda: "soon", 0, id="invalid, so backoff"),
    ],
)
@pytest.mark.worker_policy
def test_retry_after_delays_whole_subscription(system, endpoint, status, get_retry_after, min_delay):
    endpoint.respond = lambda _: (
        200 if endpoint.requests else Response(status, headers={"Retry-After": get_retry_after()})
    )
    bodies = system.publish(generate_payloads(3))

    system.drain(retry={"max": "1500ms"}, concurrency=1)

    throttled_request, next_request, *_ = endpoint.requests
    assert next_request.received_at - throttled_request.received_at >= min_delay - TIMER_TOLERANCE
    assert sorted(endpoint.delivered) == bodies
