"""Messages that a stream's limits remove before delivery are counted, logged and exported."""

import httpx
import pytest

from shf.brokers.nats.eviction_monitor import POLL_INTERVAL
from tests.harness import (
    HANG,
    SystemUnderTest,
    generate_payloads,
    get_free_port,
    holds_for_duration,
    wait_until,
)
from tests.integration.nats.helpers import count_attempt_records

pytestmark = pytest.mark.slow


@pytest.fixture
def create_limited_system(nats, endpoint, shf):
    def create(subject, **stream_config):
        nats.add_stream("SHOP", ["shop.>"], **stream_config)
        return SystemUnderTest(nats, endpoint, shf, subject)

    return create


def count_logged_losses(process):
    return sum(line["count"] for line in process.get_logs("entries lost"))


@pytest.mark.parametrize(
    ("subject", "retention"), [("shop.>", "limits"), ("shop.>", "workqueue"), ("shop.a", "limits")]
)
def test_backlog_evicted_during_a_stop_is_logged_once(create_limited_system, nats, subject, retention):
    system = create_limited_system(subject, max_msgs=10, retention=retention)
    nats.publish_many("shop.a", generate_payloads(30, "older than the consumer"))
    assert count_logged_losses(system.drain()) == 0
    nats.publish_many("shop.a", generate_payloads(100))

    assert count_logged_losses(system.drain()) == 90
    assert count_logged_losses(system.drain()) == 0


def test_eviction_of_unknown_subjects_is_a_warning(create_limited_system, nats):
    system = create_limited_system("shop.a", max_msgs=10)
    system.drain()
    nats.publish_many("shop.b", generate_payloads(95))
    nats.publish_many("shop.a", generate_payloads(5))

    process = system.drain()

    assert [line["max_count"] for line in process.get_logs("entries may be lost")] == [90]
    assert count_logged_losses(process) == 0


def test_loss_is_logged_once_even_if_no_delivery_moves_the_consumer(create_limited_system, nats):
    system = create_limited_system("shop.>", max_age=2 * 10**8, duplicate_window=10**8)
    system.drain()
    nats.publish_many("shop.a", generate_payloads(20))
    wait_until(lambda: nats.get_stream_info("SHOP")["state"]["messages"] == 0)

    assert [count_logged_losses(system.drain()) for _ in range(2)] == [20, 0]


def test_ordered_messages_that_were_returned_at_a_stop_are_counted(create_limited_system, nats, endpoint):
    system = create_limited_system("shop.a", max_msgs=10)
    endpoint.respond = lambda request: 422 if request.body.startswith(b"blocked") else 200
    system.publish(generate_payloads(10, "blocked"))
    daemon = system.start(ordering="strict", retry={"schedule": ["1h"]}, lease="1s")
    daemon.wait_for_log("delivery failed")
    daemon.stop()
    system.publish(generate_payloads(10))

    daemon = system.start()

    wait_until(lambda: count_logged_losses(daemon) == 10, state=lambda: daemon.output)


def test_subject_that_is_added_to_the_stream_is_not_a_loss(nats, endpoint, shf):
    system = SystemUnderTest(nats, endpoint, shf, nats.create_subject(max_msgs=10))
    daemon = system.start()
    config = nats.get_stream_info(nats.find_stream(system.subject))["config"]
    nats.call_api(f"STREAM.UPDATE.{config['name']}", **config | {"subjects": [system.subject, "other"]})
    nats.publish_many("other", generate_payloads(100))

    endpoint.wait_for_delivery(system.publish([b"order"]))

    holds_for_duration(lambda: count_logged_losses(daemon) == 0, POLL_INTERVAL + 0.5)


@pytest.mark.parametrize("limit", ["max_msgs", "max_msgs_per_subject"])
def test_running_daemon_exports_the_exact_count(create_limited_system, nats, endpoint, limit):
    system = create_limited_system("shop.>", **{limit: 10})
    address = f"127.0.0.1:{get_free_port()}"
    system.forwarder["admin"] = {"listen": address}
    endpoint.respond = HANG
    daemon = system.start(concurrency=1, timeout="1m")
    nats.publish("shop.first", b"first")
    endpoint.wait_for_requests(1)
    bodies = generate_payloads(100)
    nats.publish_many("shop.a", bodies)

    endpoint.release(200)
    endpoint.wait_for_delivery(bodies[-10:])

    lost_count = len(set(bodies) - set(endpoint.bodies))
    sample = f'shf_lost_messages_total{{subscription="orders"}} {lost_count}.0'
    wait_until(
        lambda: sample in httpx.get(f"http://{address}/metrics").text, sample, state=lambda: daemon.output
    )
    assert lost_count > 0
    daemon.stop()
    assert count_logged_losses(daemon) == lost_count


@pytest.mark.parametrize("is_restarted", [False, True])
def test_evicted_retries_are_counted(create_limited_system, nats, endpoint, is_restarted):
    system = create_limited_system("shop.a", max_msgs=10)
    endpoint.respond = lambda request: 422 if request.body.startswith(b"failing") else 200
    daemon = system.start(retry={"schedule": ["1h"]})
    system.publish(generate_payloads(3, "failing"))
    wait_until(lambda: len(nats.list_streams()) == 2 and count_attempt_records(system) == 3)
    if is_restarted:
        daemon.stop()

    system.publish(generate_payloads(10))

    daemon = system.start() if is_restarted else daemon
    daemon.wait_for_log("entries lost")
    daemon.stop()
    assert count_logged_losses(daemon) == 3
    assert count_attempt_records(system) == 0


@pytest.mark.parametrize("retention", ["limits", "workqueue"])
def test_retries_and_evictions_of_delivered_messages_are_not_losses(
    create_limited_system, nats, endpoint, retention
):
    system = create_limited_system("shop.>", max_msgs=20, retention=retention)
    endpoint.respond = lambda request: 422 if request.occurrence == 1 else 200
    daemon = system.start(outage="none")

    for index in range(10):
        bodies = generate_payloads(10, f"round-{index}")
        nats.publish_many("shop.a", bodies)
        endpoint.wait_for_delivery(bodies)

    holds_for_duration(lambda: count_logged_losses(daemon) == 0, 2 * POLL_INTERVAL + 0.5)
