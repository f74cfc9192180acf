"""One rate limit for several subscriptions, over replicas."""

import signal

from tests.harness import SystemUnderTest, generate_payloads, holds_for_duration, wait_until


def test_members_on_two_replicas_share_one_limit(system, endpoint, shf):
    other = SystemUnderTest(system.broker, endpoint, shf)
    system.forwarder["rate_limit_groups"] = {"partner": "40/1s"}
    settings = {"rate_limit": None, "rate_limit_group": "partner"}
    system.start(system.build_subscription(**settings), other.build_subscription(name="other", **settings))
    system.start()

    system.publish(generate_payloads(300, "a"))
    other.publish(generate_payloads(300, "b"))
    wait_until(lambda: {body[:1] for body in endpoint.bodies} == {b"a", b"b"})
    endpoint.wait_for_requests(len(endpoint.requests) + 130)

    # Load can only lengthen this. Unshared between replicas or members, it would be 1.5s.
    requests = endpoint.requests[-121:]
    assert requests[-1].received_at - requests[0].received_at > 2.2


def test_slow_group_rate_survives_restart_and_reload(system, endpoint):
    system.forwarder["rate_limit_groups"] = {"partner": "1/1m"}
    settings = {"rate_limit": None, "rate_limit_group": "partner"}
    system.publish(generate_payloads(5))
    daemon = system.start(**settings)
    endpoint.wait_for_requests(1)
    daemon.stop()

    daemon = system.start()
    assert holds_for_duration(lambda: len(endpoint.requests) == 1, 1.5)
    system.forwarder["rate_limit_groups"] = {"partner": "1/2m"}
    system.configure(**settings)
    daemon.send_signal(signal.SIGHUP)
    daemon.wait_for_log("forwarding", count=2)
    assert holds_for_duration(lambda: len(endpoint.requests) == 1, 1)


def test_process_without_messages_takes_no_share(nats, endpoint, shf):
    system = SystemUnderTest(nats, endpoint, shf)
    system.forwarder["rate_limit_groups"] = {"partner": "10/1s"}
    system.start(rate_limit=None, rate_limit_group="partner", ordering="strict")
    for _ in range(2):
        system.start()

    endpoint.wait_for_delivery(system.publish(generate_payloads(20)))

    # A third of the rate would leave 0.3s between any two requests.
    times = [request.received_at for request in endpoint.requests]
    assert min(later - earlier for earlier, later in zip(times, times[4:], strict=False)) < 0.8
