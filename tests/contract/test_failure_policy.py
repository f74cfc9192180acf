"""The failure policy, through the real command. tests/unit covers its cases in virtual time."""

import pytest

from tests.harness import HANG, generate_payloads, wait_until

THREE_ATTEMPTS = {"max_attempts": 3, "initial": "20ms", "max": "200ms"}


def fail_bad_messages(response):
    return lambda request: response if request.body.startswith(b"bad") else 200


@pytest.mark.parametrize(
    ("response", "bad_count"),
    [
        (503, 3000),
        pytest.param(503, 100, marks=pytest.mark.worker_policy),
        pytest.param(HANG, 100, marks=pytest.mark.worker_policy),
    ],
)
def test_good_messages_are_delivered_behind_consecutive_bad_messages(system, endpoint, response, bad_count):
    endpoint.respond = fail_bad_messages(response)
    system.publish(generate_payloads(bad_count, "bad"))
    good_bodies = system.publish(generate_payloads(50, "good"))

    daemon = system.start(retry=None, timeout="1s")

    endpoint.wait_for_delivery(good_bodies)
    assert len(endpoint.requests) < 400
    daemon.stop()
    system.wait_until_unfinished(bad_count)


@pytest.mark.slow
def test_large_messages_are_skipped_in_bounded_memory_and_delivered_intact(system, endpoint):
    endpoint.respond = fail_bad_messages(503)
    bad_bodies = system.publish([body.ljust(200_000) for body in generate_payloads(600, "bad")])
    good_bodies = system.publish(generate_payloads(5, "good"))
    daemon = system.start(timeout="60s")
    initial_rss_mb = daemon.peak_rss_mb

    endpoint.wait_for_delivery(good_bodies, timeout=90)
    # On RabbitMQ, republished copies that await confirmation have a separate memory limit.
    if system.broker.name != "rabbitmq":
        assert daemon.peak_rss_mb - initial_rss_mb < 100, "the bad messages are 120 MB"
    endpoint.respond = 200

    system.wait_until_finished(timeout=60)
    assert sorted(endpoint.delivered) == bad_bodies + good_bodies


@pytest.mark.parametrize(("message_count", "ordering"), [(3, "none"), (20, "strict")])
@pytest.mark.worker_policy
def test_refused_connections_create_no_dead_letter_with_small_backlog(
    system, endpoint, message_count, ordering
):
    if ordering != "none" and system.broker.name == "rabbitmq":
        pytest.skip("RabbitMQ has no ordering")
    endpoint.stop()
    bodies = system.publish(generate_payloads(message_count))
    daemon = system.start(retry=THREE_ATTEMPTS, ordering=ordering)
    daemon.wait_for_log("endpoint down")
    daemon.wait_for_log("delivery failed", count=5)

    endpoint.start()

    system.wait_until_finished()
    assert (sorted(endpoint.bodies) if ordering == "none" else endpoint.bodies) == bodies
    assert {request.attempt for request in endpoint.requests} == {1}


@pytest.mark.parametrize("status", [500, pytest.param(401, marks=pytest.mark.worker_policy)])
def test_error_status_for_every_message_creates_no_dead_letter(system, endpoint, status):
    endpoint.respond = status
    bodies = system.publish(generate_payloads(200))
    system.start(retry=THREE_ATTEMPTS)
    wait_until(lambda: len(endpoint.get_requests(bodies[-1])) > 4)

    endpoint.respond = 200

    system.wait_until_finished()
    assert sorted(endpoint.delivered) == bodies


@pytest.mark.worker_policy
def test_single_message_failing_with_500_gets_exactly_max_attempts(system, endpoint):
    endpoint.respond = 500
    system.publish([b"order"])

    system.drain(retry=THREE_ATTEMPTS)

    assert [request.attempt for request in endpoint.requests] == [1, 2, 3]
    assert [dead_letter["attempts"] for dead_letter in system.list_dead_letters()] == [3]


def test_poison_messages_reach_max_attempts_and_drain_exits(system, endpoint):
    endpoint.respond = fail_bad_messages(503)
    system.publish(generate_payloads(10, "bad"))
    good_bodies = system.publish(generate_payloads(200, "good"))

    system.drain(retry=THREE_ATTEMPTS)

    assert sorted(endpoint.delivered) == good_bodies
    assert [dead_letter["attempts"] for dead_letter in system.list_dead_letters()] == [3] * 10


@pytest.mark.worker_policy
def test_invalid_requests_do_not_make_outage_failures_count_as_attempts(system, endpoint):
    endpoint.respond = 503
    too_many_headers = {f"ce-{index}": "" for index in range(2001)}
    bodies = generate_payloads(40)
    for start in range(0, 40, 4):
        system.publish(bodies[start : start + 4])
        system.publish([b"invalid"], too_many_headers)
    daemon = system.start(retry={"max_attempts": 1}, concurrency=1)
    daemon.wait_for_log("endpoint down")

    endpoint.respond = 200

    system.wait_until_finished()
    assert sorted(endpoint.delivered) == bodies
    assert len(system.list_dead_letters()) == 10


def test_restarts_during_outage_do_not_count_as_attempts(system, endpoint):
    endpoint.respond = 503
    bodies = system.publish(generate_payloads(50))
    for _ in range(3):
        daemon = system.start(retry={"max_attempts": 4})
        daemon.wait_for_log("endpoint down")
        daemon.stop()
    failed_bodies = set()

    def fail_once(request):
        is_first = request.body not in failed_bodies
        failed_bodies.add(request.body)
        return 500 if is_first else 200

    endpoint.respond = fail_once
    system.drain()

    assert sorted(endpoint.delivered) == bodies
    assert {request.attempt for request in endpoint.requests if request.status != 200} == {1}


def test_max_age_creates_dead_letters_during_outage(system, endpoint):
    endpoint.stop()
    system.publish(generate_payloads(3))

    system.drain(retry={"max_age": "500ms"})

    assert [dead_letter["reason"] for dead_letter in system.list_dead_letters()] == [
        "max-age reached: connection refused"
    ] * 3


@pytest.mark.worker_policy
def test_outage_none_counts_refused_connections(system, endpoint):
    endpoint.stop()
    system.publish(generate_payloads(20))

    daemon = system.drain(retry=THREE_ATTEMPTS, outage="none")

    assert [dead_letter["attempts"] for dead_letter in system.list_dead_letters()] == [3] * 20
    assert not daemon.get_logs("endpoint down")
