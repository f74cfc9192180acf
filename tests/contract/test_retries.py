"""Retries wait in the broker, on the configured schedule, and the attempt count survives a restart."""

import itertools
import ssl

import pytest
import trustme

from tests.harness import (
    HANG,
    RESET,
    Endpoint,
    SystemUnderTest,
    get_free_port,
    holds_for_duration,
    wait_until,
)

MIN_DELAY_RATIO = 0.75  # a broker with fixed retry queues may round a delay down by a quarter


def get_intervals(requests):
    return [later.received_at - earlier.received_at for earlier, later in itertools.pairwise(requests)]


def create_untrusted_tls_context():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    return context


def test_each_backoff_policy_delays_as_configured(system, shf, enter_context):
    policies = {
        "exponential": ({"initial": "200ms", "factor": 2, "max": "1m"}, [0.2, 0.4, 0.8]),
        "capped": ({"initial": "200ms", "factor": 1000, "max": "500ms"}, [0.2, 0.5, 0.5]),
        "fixed": ({"backoff": "fixed", "initial": "400ms"}, [0.4, 0.4, 0.4]),
        "polynomial": ({"backoff": "polynomial", "initial": "200ms", "max": "1m"}, [1.2]),
        "schedule": ({"schedule": ["100ms", "700ms"]}, [0.1, 0.7, 0.7]),
    }
    systems = {}
    for name, (_, delays) in policies.items():
        endpoint = enter_context(
            Endpoint(lambda request, delays=delays: 500 if request.occurrence <= len(delays) else 200)
        )
        systems[name] = SystemUnderTest(system.broker, endpoint, shf)
        systems[name].publish([b"order"])

    system.drain(
        *(
            systems[name].build_subscription(name=name, retry=retry | {"jitter": 0})
            for name, (retry, _) in policies.items()
        )
    )

    for name, (_, delays) in policies.items():
        requests = systems[name].endpoint.requests
        assert [request.attempt for request in requests] == list(range(1, len(delays) + 2)), name
        assert len({request.idempotency_key for request in requests}) == 1, name
        for interval, delay in zip(get_intervals(requests), delays, strict=True):
            assert delay * MIN_DELAY_RATIO <= interval < delay + 10, name


def test_attempt_count_survives_crash(system, endpoint):
    endpoint.respond = 500
    system.publish([b"order"])
    daemon = system.start(lease="2s", retry={"max_attempts": 3, "schedule": ["100ms", "8s"], "jitter": 0})
    endpoint.wait_for_requests(2)
    # Some brokers count an attempt only once its retry is stored, and do not signal when that happens.
    assert holds_for_duration(lambda: len(endpoint.requests) == 2, 5)

    daemon.kill()
    system.drain()

    assert [request.attempt for request in endpoint.requests] == [1, 2, 3]
    assert [dead_letter["attempts"] for dead_letter in system.list_dead_letters()] == [3]


def test_delayed_retry_survives_restart_of_shf_and_broker(system, endpoint):
    endpoint.respond = lambda request: 500 if request.occurrence == 1 else 200
    system.publish([b"order"])
    daemon = system.start(lease="10m", retry={"schedule": ["4s"], "jitter": 0})
    daemon.wait_for_log("delivery failed")

    daemon.stop()
    system.broker.wait_for_persistence()
    system.broker.restart()
    system.drain()

    first, second = endpoint.requests
    # JetStream can lose up to a second of the delay in a restart.
    assert second.received_at - first.received_at >= 2.9
    assert (second.attempt, second.idempotency_key) == (2, first.idempotency_key)


@pytest.mark.worker_policy
def test_each_network_failure_is_retried_and_logged_with_its_cause(system, shf, enter_context):
    # The resolver rejects a label of over 63 bytes locally, so no query leaves the machine.
    urls = {
        "name not resolved": f"http://{'x' * 64}.invalid:{get_free_port()}/",
        "connection refused": f"http://127.0.0.1:{get_free_port()}/",
        "connection lost": enter_context(Endpoint(RESET)).url,
        "timeout": enter_context(Endpoint(HANG)).url,
        "tls failed": enter_context(Endpoint(tls=create_untrusted_tls_context())).url,
    }
    subscriptions = []
    for cause, url in urls.items():
        cause_system = SystemUnderTest(system.broker, system.endpoint, shf)
        cause_system.publish([b"order"])
        timeout = "200ms" if cause == "timeout" else "20s"
        name = cause.replace(" ", "-")
        subscriptions += [
            cause_system.build_subscription(
                name=name, endpoint=url, timeout=timeout, retry={"max_attempts": 2}, outage="none"
            )
        ]

    process = system.drain(*subscriptions)

    for cause in urls:
        name = cause.replace(" ", "-")
        failure = process.get_logs("delivery failed", subscription=name)[0]
        assert failure["cause"].startswith(cause)
        assert (failure["attempt"], "next_try" in failure) == (1, True)
        assert process.get_logs("dead letter", subscription=name)


@pytest.mark.worker_policy
def test_message_is_delivered_after_refused_and_reset_connections(system, endpoint):
    endpoint.stop()
    endpoint.respond = lambda request: RESET if request.occurrence == 1 else 200
    system.publish([b"order"])
    daemon = system.start()

    daemon.wait_for_log("delivery failed")
    endpoint.start()

    wait_until(lambda: endpoint.delivered)
    assert endpoint.bodies == [b"order", b"order"]
