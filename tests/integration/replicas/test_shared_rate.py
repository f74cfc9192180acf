"""`rate-limit` and `Retry-After` hold over replicas and restarts."""

import json
import time

import pytest

from tests.harness import (
    Endpoint,
    JetStream,
    NatsServer,
    Response,
    SystemUnderTest,
    generate_payloads,
    holds_for_duration,
    wait_until,
)

# Longer than a new process waits for its peers.
OBSERVATION_TIME = 0.8


def get_paths(requests):
    return {request.path for request in requests}


def respond_once_with_retry_after(endpoint, seconds):
    def respond(_request):
        endpoint.respond = 200
        return Response(429, headers={"Retry-After": seconds})

    endpoint.respond = respond
    return wait_until(lambda: next((request for request in endpoint.requests if request.status == 429), None))


def test_replicas_share_one_limit_from_first_request_and_take_over_share_of_killed_replica(system):
    system.publish(generate_payloads(5000))
    daemons = [
        system.start(rate_limit="50/1s", endpoint=f"{system.endpoint.url}/{name}", queue_group="shared")
        for name in "abc"
    ]
    wait_until(lambda: len(get_paths(system.endpoint.requests)) == 3)
    system.endpoint.wait_for_requests(len(system.endpoint.requests) + 160)

    # Over three seconds, as a busy machine delivers requests in bursts. Unshared, there would be 450.
    times = [request.received_at for request in system.endpoint.requests]
    assert all(later - earlier > 2.6 for earlier, later in zip(times, times[150:], strict=False))

    for daemon in daemons[1:]:
        daemon.kill()

    def get_recent_requests():
        return [request for request in system.endpoint.requests if request.received_at > time.monotonic() - 1]

    wait_until(lambda: len(get_paths(get_recent_requests())) == 1 and len(get_recent_requests()) > 35)


def test_denied_heartbeats_and_rate_state_are_logged_once_and_deliveries_continue(
    tmp_path, enter_context, endpoint, shf
):
    users = """authorization { users = [
        { user = admin, password = a },
        { user = shf, password = s, permissions { publish = "$JS.>", subscribe = "_INBOX.>" } }
    ] }"""
    server = NatsServer(tmp_path / "nats", config=users)
    system = SystemUnderTest(
        enter_context(JetStream(server, login={"user": "admin", "pass": "a"})), endpoint, shf
    )
    system.forwarder["nats"] |= {"user": "shf", "password": "s"}
    bodies = system.publish(generate_payloads(5))

    run = system.drain(rate_limit="1/1m", burst=5)

    (heartbeat_warning,) = run.get_logs("rate limits are per process")
    assert "_SHF.heartbeats" in heartbeat_warning["cause"]
    (store_warning,) = run.get_logs("rate state not stored")
    assert "permissions" in store_warning["cause"]
    assert sorted(endpoint.bodies) == bodies


@pytest.mark.worker_policy
def test_retry_after_delays_every_replica_including_one_that_joins(system, endpoint):
    endpoint.respond = Response(delay=0.02)
    system.publish(generate_payloads(5000))
    for name in "abc":
        system.start(headers=[f"Replica: {name}"], concurrency=1, retry={"max": "1m"})
    wait_until(lambda: len({request.headers["replica"] for request in endpoint.requests}) == 3)

    start_time = respond_once_with_retry_after(endpoint, 6).received_at
    system.start()

    wait_until(lambda: endpoint.requests[-1].received_at > start_time + 5.9)
    assert [request for request in endpoint.requests if 1 < request.received_at - start_time < 5.9] == []


def test_long_retry_after_survives_restart(system, endpoint):
    endpoint.respond = Response(429, headers={"Retry-After": 60})
    system.publish(generate_payloads(3))
    daemon = system.start(concurrency=1, retry={"max": "1m"})
    endpoint.wait_for_requests(1)
    daemon.stop()

    system.start()

    assert holds_for_duration(lambda: len(endpoint.requests) == 1, OBSERVATION_TIME)


@pytest.mark.worker_policy
def test_retry_after_delays_only_its_origin_in_every_replica_and_after_restart(
    system, endpoint, enter_context
):
    limited = enter_context(Endpoint(Response(429, headers={"Retry-After": 60})))

    def publish_requests(*targets):
        system.publish([json.dumps({"url": target.url}).encode() for target in targets])

    def deliver_to_other_origin(*targets):
        expected_count = len(endpoint.requests) + targets.count(endpoint)
        publish_requests(*targets)
        endpoint.wait_for_requests(expected_count)

    requests = {"allow_urls": [limited.url, endpoint.url]}
    system.configure(endpoint=None, requests=requests, rate_limit="20/1s", retry={"max": "1m"})
    daemons = [system.start(), system.start()]
    publish_requests(limited)
    limited.wait_for_requests(1)
    # At this rate, these take longer than the heartbeat that informs the other replica.
    deliver_to_other_origin(*[endpoint] * 10)

    deliver_to_other_origin(*[limited, limited, endpoint] * 10)
    assert len(limited.requests) == 1

    for daemon in daemons:
        daemon.stop()
    system.start()

    deliver_to_other_origin(*[limited, endpoint] * 5)
    assert len(limited.requests) == 1


def test_slow_rate_survives_kill_and_restart(system, endpoint):
    system.publish(generate_payloads(10))
    daemon = system.start(rate_limit="1/1m")
    endpoint.wait_for_requests(1)
    daemon.kill()

    for _ in range(2):
        daemon = system.start()
        assert holds_for_duration(lambda: len(endpoint.requests) == 1, OBSERVATION_TIME)
        daemon.stop()
        assert not daemon.get_logs(level="warning")


@pytest.mark.slow
def test_restart_does_not_refill_burst(system, endpoint):
    system.publish(generate_payloads(2))
    system.drain(rate_limit="1/1h", burst=5)
    system.publish(generate_payloads(10, "later"))

    system.start()

    endpoint.wait_for_requests(5)
    assert holds_for_duration(lambda: len(endpoint.requests) == 5, OBSERVATION_TIME)


@pytest.mark.parametrize("broker_kind", ["nats", "redis"])
@pytest.mark.parametrize(
    ("rate_limit", "response"),
    [("1/1m", 200), ("none", Response(429, headers={"Retry-After": 60}))],
    ids=["slow rate", "Retry-After"],
)
def test_new_leader_of_ordered_subscription_continues_wait(system, endpoint, rate_limit, response):
    endpoint.respond = response
    leader = system.start(rate_limit=rate_limit, ordering="strict", lease="1s", retry={"max": "1m"})
    leader.wait_for_log("took the turn")
    follower = system.start()
    follower.wait_for_log("standby")
    system.publish(generate_payloads(3))
    endpoint.wait_for_requests(1)

    leader.stop()

    follower.wait_for_log("took the turn")
    assert holds_for_duration(lambda: len(endpoint.requests) == 1, OBSERVATION_TIME)
