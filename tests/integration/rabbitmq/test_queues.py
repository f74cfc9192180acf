"""Existing queues, and the queues that shf declares."""

import asyncio

import pytest

from shf.brokers.rabbitmq.client import patch_pamqp
from tests.harness import HANG, Endpoint, SystemUnderTest, generate_payloads, wait_until


def fail_first_request(request):
    return 500 if request.occurrence == 1 else 200


def test_existing_classic_queue_is_consumed_unchanged(broker, endpoint, shf):
    queue = broker.create_subject({"x-queue-type": "classic", "x-max-priority": 5})
    system = SystemUnderTest(broker, endpoint, shf, queue)
    endpoint.respond = fail_first_request
    bodies = system.publish(generate_payloads(100))

    system.drain()

    assert sorted(endpoint.bodies) == sorted(bodies * 2)
    assert system.unfinished_count == 0


def test_declared_queue_is_bound_and_retries_and_replays_reach_no_other_queue(broker, endpoint, shf):
    other_queue = broker.create_subject()
    broker.run_on_channel(lambda channel: channel.queue_bind(other_queue, "amq.topic", "order.paid"))
    system = SystemUnderTest(broker, endpoint, shf, "paid")
    system.configure(exchange="amq.topic", routing_key="order.*", retry={"max_attempts": 2})
    assert "shf will declare" in shf.run("check", "--connect").stdout
    assert broker.list_queues() == [other_queue]

    endpoint.respond = 500
    shf.run("publish", system.NAME, "order", "--subject", "order.paid")
    assert "no queue" in shf.run("publish", system.NAME, "x", "--subject", "unbound", expect=1).stderr
    system.drain()
    endpoint.respond = 200
    system.run_dead_command("replay", "--all")
    system.drain()

    assert [request.attempt for request in endpoint.requests] == [1, 2, 1]
    assert len({request.idempotency_key for request in endpoint.requests}) == 1
    assert {request.headers["stan-subject"] for request in endpoint.requests} == {"order.paid"}
    assert broker.count_ready(other_queue) == 1


def test_missing_exchange_is_reported_and_does_not_stop_other_subscription(system, endpoint):
    system.publish([b"order"])
    system.configure(
        system.build_subscription(),
        system.build_subscription(name="lost", subject="lost", exchange="nowhere"),
    )

    process = system.shf.run("--drain", expect=1)

    assert "the exchange nowhere does not exist" in process.stderr
    assert endpoint.bodies == [b"order"]


def test_deleted_queue_is_redeclared_and_other_subscription_keeps_its_channel(
    system, endpoint, shf, enter_context
):
    other = SystemUnderTest(system.broker, enter_context(Endpoint(HANG)), shf)
    other.publish([b"slow"])
    daemon = system.start(system.build_subscription(), other.build_subscription(name="other", timeout="1m"))
    other.endpoint.wait_for_requests(1)

    system.broker.delete_queue(system.subject)
    daemon.wait_for_log("consumer recreated")
    endpoint.wait_for_delivery(system.publish([b"later"]))

    assert system.broker.count_ready(other.subject) == 0
    assert other.endpoint.bodies == [b"slow"]


def test_short_delay_is_not_blocked_by_long_delay(system, endpoint):
    endpoint.respond = lambda request: 500 if request.body == b"long" else fail_first_request(request)
    system.publish([b"long"])
    system.start(retry={"schedule": ["100ms", "1h"], "jitter": 0})
    (hour_queue,) = wait_until(
        lambda: [name for name in system.broker.list_queues() if name.endswith(".3300000ms")]
    )
    wait_until(lambda: system.broker.count_ready(hour_queue))

    endpoint.wait_for_delivery(system.publish([b"short"]))

    retry = system.broker.run_on_channel(lambda channel: channel.basic_get(hour_queue))
    assert (retry.body, retry.header.properties.headers["x-retry-count"]) == (b"long", 2)


def test_repeatedly_requeued_message_does_not_reach_delivery_limit(broker, endpoint, shf):
    queue = broker.create_subject({"x-delivery-limit": 12})
    system = SystemUnderTest(broker, endpoint, shf, queue)
    system.publish([b"order"])
    system.forwarder["shutdown_grace"] = "1ms"

    async def requeue_ten_times(channel):
        for _ in range(10):
            while not (message := await channel.basic_get(queue)).body:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            await channel.basic_nack(message.delivery_tag)
        await channel.queue_declare(queue, passive=True)

    broker.run_on_channel(requeue_ten_times)
    endpoint.respond = HANG
    daemon = system.start(timeout="1m")
    endpoint.wait_for_requests(1)
    daemon.stop()
    broker.run_on_channel(requeue_ten_times)
    endpoint.respond = 200
    system.drain()

    assert [request.attempt for request in endpoint.requests] == [1, 1]


def test_reading_dead_letters_preserves_all_and_their_order(system, endpoint):
    endpoint.respond = 400
    system.publish(generate_payloads(100))
    system.drain(dead_letter={"on_status": [400]})

    dead_letters = system.list_dead_letters()
    system.run_dead_command("show", dead_letters[40]["id"])

    assert system.list_dead_letters() == dead_letters
    assert len(dead_letters) == 100


@pytest.mark.parametrize("retry_count", [1, 900], ids=["one retry", "enough to block the connection"])
def test_unresponsive_retry_queue_is_skipped(system, endpoint, retry_count):
    endpoint.respond = fail_first_request
    daemon = system.start(retry={"schedule": ["100ms"], "jitter": 0}, dead_letter={"on_status": [400]})
    endpoint.wait_for_delivery(system.publish([b"first"]))
    system.wait_until_finished()
    (suspended_queue,) = (name for name in system.broker.list_queues() if name.endswith(".100ms"))
    system.broker.server.evaluate(f"sys:suspend('%2F_{suspended_queue}')")
    try:
        endpoint.wait_for_delivery(system.publish(generate_payloads(retry_count, "waits in shf")))
        endpoint.wait_for_delivery(system.publish([b"waits in the next queue"]))
        endpoint.respond = 400
        system.publish([b"needs the same connection"])
        daemon.wait_for_log("dead letter")
    finally:
        system.broker.server.evaluate(f"sys:resume('%2F_{suspended_queue}')")

    assert any(name.endswith(".150ms") for name in system.broker.list_queues())


def test_new_retry_queue_is_used_only_after_durability_delay(system, endpoint):
    endpoint.respond = fail_first_request
    system.publish([b"order"])

    system.drain(retry={"schedule": ["10ms"]})

    first, second = endpoint.requests
    assert second.received_at - first.received_at >= 1


def test_stream_queue_is_rejected(broker, endpoint, shf):
    SystemUnderTest(broker, endpoint, shf, broker.create_subject({"x-queue-type": "stream"})).configure()

    assert "is a stream" in shf.run("--drain", expect=1).output
    assert "is a stream" in shf.run("check", "--connect", expect=1).output


def test_names_can_contain_any_character(broker, endpoint, shf):
    patch_pamqp()
    exchange, key = "börse|" + "x" * 200, "schlüssel=(1)"
    broker.run_on_channel(lambda channel: channel.exchange_declare(exchange, durable=True))
    system = SystemUnderTest(broker, endpoint, shf, "bestellungen-ü a|b=c+d")
    system.configure(exchange=exchange, routing_key=key)
    endpoint.respond = fail_first_request

    shf.run("publish", system.NAME, "order", "--subject", key)
    system.drain()

    assert endpoint.bodies == [b"order"] * 2
