import signal

from tests.harness import SystemUnderTest, generate_payloads, get_free_port


def test_reload_counts_no_attempt_for_requeued_messages(nats, endpoint, shf):
    system = SystemUnderTest(nats, endpoint, shf)
    bodies = system.publish(generate_payloads(3))
    daemon = system.start(rate_limit="1/1h")
    endpoint.wait_for_requests(1)
    for reload_count, rate_limit in enumerate(["2/1h", "none"], start=1):
        system.configure(rate_limit=rate_limit)
        daemon.send_signal(signal.SIGHUP)
        daemon.wait_for_log("reloaded", count=reload_count)
    endpoint.wait_for_delivery(bodies)
    assert [request.attempt for request in endpoint.requests] == [1, 1, 1]


def test_restarts_during_outage_count_no_attempt(system, endpoint):
    bodies = system.publish(generate_payloads(20))
    system.configure(endpoint=f"http://127.0.0.1:{get_free_port()}/")
    for _ in range(3):
        daemon = system.start()
        daemon.wait_for_log("endpoint down")
        daemon.stop()

    system.drain(endpoint=endpoint.url)

    assert sorted(endpoint.delivered) == bodies
    assert {request.attempt for request in endpoint.requests} == {1}
