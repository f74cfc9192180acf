"""Unacked messages: their number and size, and their handling after a connection loss or an alarm."""

import sys

import pytest

from tests.harness import HANG, Proxy, Response, generate_payloads, holds_for_duration, wait_until


def test_prefetch_is_bounded_by_rate_limit_and_concurrency(system, endpoint):
    system.publish(generate_payloads(200))
    daemon = system.start(rate_limit="1/1h")
    endpoint.wait_for_requests(1)
    assert holds_for_duration(lambda: system.broker.count_ready(system.subject) >= 190, 0.5)
    daemon.stop()

    endpoint.respond = HANG
    system.start(concurrency=20, timeout="1m")
    endpoint.wait_for_requests(21)
    assert holds_for_duration(lambda: system.broker.count_ready(system.subject) >= 199 - 3 * 20, 0.5)


def test_slow_endpoint_under_rate_limit_reaches_full_concurrency(system, endpoint):
    endpoint.respond = Response(delay=2)
    system.publish(generate_payloads(300))

    system.start(rate_limit="20/1s", concurrency=30)

    wait_until(lambda: endpoint.peak_concurrency == 30)


def test_failing_messages_that_fill_prefetch_do_not_block_later_messages(system, endpoint):
    endpoint.respond = lambda request: 503 if request.body.startswith(b"bad") else 200
    system.publish(generate_payloads(8, "bad"))
    daemon = system.start(concurrency=1, retry={"schedule": ["1h"]})
    daemon.wait_for_log("endpoint down")

    endpoint.wait_for_delivery(system.publish(generate_payloads(5, "good")))


def test_requests_in_flight_during_connection_loss_are_not_repeated(system, endpoint, enter_context):
    proxy = enter_context(Proxy(system.broker.ports[0]))
    system.forwarder = system.broker.build_config([proxy.port])
    endpoint.respond = HANG
    bodies = system.publish(generate_payloads(4))
    daemon = system.start(timeout="1m")
    endpoint.wait_for_requests(4)

    proxy.drop_connections()
    daemon.wait_for_log("broker unreachable")
    endpoint.wait_for_requests(4 + len(system.publish([b"later"])))
    endpoint.release()

    system.wait_until_finished()
    assert sorted(endpoint.bodies) == [b"later", *bodies]


def test_memory_alarm_blocks_only_retries(system, endpoint):
    endpoint.respond = lambda request: 500 if request.body == b"bad" and request.occurrence == 1 else 200
    bodies = system.publish([b"bad", *generate_payloads(300)])
    alarm = "{resource_limit, memory, node()}"
    system.broker.server.evaluate(f"rabbit_alarm:set_alarm({{{alarm}, []}})")
    try:
        system.start()
        system.wait_until_unfinished(1)
    finally:
        system.broker.server.evaluate(f"rabbit_alarm:clear_alarm({alarm})")

    system.wait_until_finished()
    assert sorted(endpoint.delivered) == bodies


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
@pytest.mark.new_interpreter
def test_large_messages_after_small_ones_stay_in_the_broker(system, endpoint):
    endpoint.respond = lambda request: Response(delay=0.05) if len(request.body) > 100 else 200
    system.publish(generate_payloads(3000) + [b"x" * 1_000_000] * 250)
    daemon = system.start(concurrency=4)

    wait_until(lambda: len(endpoint.requests) > 3020, timeout=60)

    assert daemon.peak_rss_mb < 220


def test_process_that_starts_during_memory_alarm_delivers_at_slow_rate(system, endpoint):
    bodies = system.publish(generate_payloads(3))
    alarm = "{resource_limit, memory, node()}"
    system.broker.server.evaluate(f"rabbit_alarm:set_alarm({{{alarm}, []}})")
    try:
        daemon = system.start(rate_limit="1/1m", burst=3)
        endpoint.wait_for_delivery(bodies, timeout=10)
        daemon.stop()
    finally:
        system.broker.server.evaluate(f"rabbit_alarm:clear_alarm({alarm})")
