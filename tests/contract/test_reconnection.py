"""After losing the broker, the connection or its consumer, shf recovers automatically and logs it."""

import pytest

from tests.harness import HANG, Proxy, generate_payloads, wait_until


def test_daemon_waits_for_broker_that_is_down_at_startup(system, endpoint, shf, enter_context):
    proxy = enter_context(Proxy(system.broker.ports[0]))
    system.forwarder = system.broker.build_config([proxy.port])
    system.publish([b"early"])
    system.configure()
    proxy.stop()

    daemon = shf.start()
    daemon.wait_for_log("broker unreachable")
    proxy.start()

    system.wait_until_finished()
    assert endpoint.bodies == [b"early"]


def test_daemon_resumes_backlog_after_broker_restart(system, endpoint):
    endpoint.respond = lambda request: 200 if len(endpoint.requests) < 50 else HANG
    bodies = system.publish(generate_payloads(200))
    daemon = system.start(concurrency=4, lease="2s", timeout="1m")
    endpoint.wait_for_requests(54)
    system.wait_until_unfinished(150)
    connect_count = len(daemon.get_logs("broker connected"))

    system.broker.wait_for_persistence()
    system.broker.stop()
    daemon.wait_for_log("broker unreachable")
    endpoint.release()  # these four complete while their acks cannot be sent
    system.broker.start()

    system.wait_until_finished()
    assert sorted(set(endpoint.delivered)) == bodies
    assert {request.body for request in endpoint.requests if request.occurrence > 1} <= set(
        endpoint.bodies[50:54]
    )
    assert len(daemon.get_logs("broker connected")) > connect_count
    assert len(daemon.get_logs()) < 20


def test_daemon_reconnects_after_each_connection_reset(system, endpoint, enter_context):
    proxy = enter_context(Proxy(system.broker.ports[0]))
    system.forwarder = system.broker.build_config([proxy.port])
    bodies = system.publish(generate_payloads(600))
    system.start(rate_limit="500/1s", lease="2s")

    for count in (100, 300):
        endpoint.wait_for_requests(count)
        proxy.drop_connections()

    system.wait_until_finished()
    assert sorted(set(endpoint.delivered)) == bodies
    assert len({request.idempotency_key for request in endpoint.requests}) == len(bodies)


def test_deleted_consumer_is_recreated_without_skipping_or_repeating_messages(system, endpoint):
    if not system.broker.has_durable_consumer:
        pytest.skip("this broker has no durable consumer")
    daemon = system.start()
    acked_bodies = system.publish(generate_payloads(20, "done"))
    system.wait_until_finished()
    endpoint.respond = 500
    failing_bodies = system.publish([b"failing"])
    wait_until(lambda: endpoint.get_requests(b"failing"))

    system.broker.delete_consumer(system.subject)
    later_bodies = system.publish(generate_payloads(20, "later"))
    daemon.wait_for_log("consumer recreated")
    endpoint.respond = 200

    system.wait_until_finished()
    assert sorted(set(endpoint.delivered)) == acked_bodies + failing_bodies + later_bodies
    assert sorted(body for body in endpoint.bodies if body in acked_bodies) == acked_bodies
