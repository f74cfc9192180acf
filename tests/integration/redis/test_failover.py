"""Failovers under load. These run only with `--topology sentinel` or `--topology cluster`."""

import asyncio
import contextlib

import pytest

from shf.brokers.errors import BrokerConnectionError
from shf.brokers.redis.connection import PING_TIMEOUT
from shf.core.concurrency import race
from tests.harness import Proxy, generate_payloads, wait_until
from tests.harness.consumers import fetch_exactly
from tests.harness.redis_replicated import RECOVERY_TIMEOUT


@pytest.fixture
def system(create_replicated_system):
    return create_replicated_system("sentinel", "cluster")


@contextlib.contextmanager
def kill_primary(broker, subject):
    broker.kill_leader(subject)
    yield


def freeze_primary(broker, subject):
    return broker.get_primary(subject).freeze()


@contextlib.contextmanager
def demote_primary(broker, subject):
    broker.start_manual_failover(subject)
    yield


def list_shf_connections(node):
    """Return all connections except those of the harness, of sentinels and of replication."""
    own_id = str(node.client.client_id())
    return [
        connection
        for connection in node.client.client_list()
        if connection["id"] != own_id
        and not connection["name"].startswith("sentinel")
        and not set(connection["flags"]) & set("MS")
    ]


@pytest.mark.parametrize("fail_primary", [kill_primary, freeze_primary, demote_primary])
def test_failover_loses_no_message_retry_or_dead_letter(system, endpoint, fail_primary):
    def respond_by_body(request):
        if request.body.startswith(b"invalid"):
            return 422
        return 500 if request.body.endswith(b"0") and request.occurrence == 1 else 200

    broker, subject = system.broker, system.subject
    old_primary, new_primary = broker.get_primary(subject), broker.get_replica(subject)
    endpoint.respond = respond_by_body
    bodies = system.publish([b"invalid-1", *generate_payloads(600), b"invalid-2"])
    daemon = system.start(rate_limit="200/1s", dead_letter={"on_status": [422]})
    endpoint.wait_for_requests(100)

    with fail_primary(broker, subject):
        wait_until(lambda: broker.get_primary(subject) is new_primary, timeout=RECOVERY_TIMEOUT)
        bodies += system.publish([b"late"])
        system.wait_until_finished(RECOVERY_TIMEOUT)

        assert set(endpoint.delivered) == set(bodies) - {b"invalid-1", b"invalid-2"}
        assert len({request.idempotency_key for request in endpoint.requests}) == len(bodies)
        assert len(system.list_dead_letters()) == 2
        assert f"PING within {PING_TIMEOUT:g}s" not in daemon.stderr
        if old_primary.is_responsive:
            wait_until(lambda: not list_shf_connections(old_primary))
        with new_primary.client.pubsub(ignore_subscribe_messages=True) as subscriber:
            subscriber.subscribe("shf:heartbeats:0")
            wait_until(subscriber.get_message, "a heartbeat")


def test_idle_subscription_leaves_hung_primary(system, endpoint):
    broker, subject = system.broker, system.subject
    # No lease renewal, and so no command, follows the failover.
    daemon = system.start(lease="10m")
    endpoint.wait_for_delivery(system.publish([b"first"]))
    system.wait_until_finished()

    with freeze_primary(broker, subject):
        endpoint.wait_for_delivery(system.publish([b"second"]))

    assert "PING" not in daemon.wait_for_log("broker unreachable")["cause"]


def test_ordered_subscription_keeps_order_across_failover(system, endpoint):
    bodies = system.publish(generate_payloads(300))
    system.start(ordering="strict", rate_limit="100/1s", lease="3s")
    endpoint.wait_for_requests(50)

    system.broker.kill_leader(system.subject)

    system.wait_until_finished(RECOVERY_TIMEOUT)
    assert list(dict.fromkeys(endpoint.bodies)) == bodies


async def test_command_with_lost_response_is_not_repeated(system, open_broker, enter_context):
    client = system.broker.get_client(system.subject)
    proxy = enter_context(Proxy(system.broker.ports[0], delay=0.2))
    system.forwarder = system.broker.build_config([proxy.port])
    async with open_broker() as (broker, subscription):
        await broker.validate(subscription)
        publish_task = asyncio.create_task(broker.publish(subscription, None, [], [b"order"]))
        await asyncio.to_thread(wait_until, lambda: client.xlen(system.subject))

        proxy.drop_connections()

        with pytest.raises(BrokerConnectionError):
            await publish_task
    assert client.xlen(system.subject) == 1


def cut_replication(broker, subject):
    """Make the next failover discard all later writes. Return the primary and its replica."""
    primary, replica = broker.get_primary(subject), broker.get_replica(subject)
    broker.wait_for_replication(subject)
    replica.client.config_set("masterauth", "wrong")
    replica.client.config_set("masteruser", "nobody")
    primary.client.client_kill_filter(_type="replica")
    return primary, replica


async def fetch_message(consumer):
    """Run `consumer` until it has one message, so that it sends nothing afterwards."""
    messages = []

    async def fetch():
        messages.extend(await fetch_exactly(consumer, 1))

    await consumer.connect()
    await race([fetch(), consumer.run()])
    return messages[0]


async def reconnect_after_failover(consumer, broker, subject, replica):
    await asyncio.to_thread(
        wait_until, lambda: broker.get_primary(subject) is replica, timeout=RECOVERY_TIMEOUT
    )
    async with asyncio.timeout(RECOVERY_TIMEOUT):
        while True:
            with contextlib.suppress(BrokerConnectionError):
                return await consumer.connect()
            await asyncio.sleep(0.1)


async def test_ack_of_discarded_entry_does_not_settle_another_with_its_id(system, open_broker):
    subject = system.subject
    async with open_broker() as (broker, subscription), broker.create_consumer(subscription) as consumer:
        await consumer.connect()
        primary, replica = cut_replication(system.broker, subject)
        primary.client.xadd(subject, {"data": "discarded"}, id="5-0")
        message = await fetch_message(consumer)
        primary.kill()
        await reconnect_after_failover(consumer, system.broker, subject, replica)
        replica.client.xadd(subject, {"data": "kept"}, id="5-0")
        replica.client.xreadgroup(f"shf_{subscription.storage_id}", "another-process", {subject: ">"})

        consumer.ack(message)
        await race([consumer.flush(), consumer.run()])

    assert system.unfinished_count == 1


async def test_unconfirmed_ack_is_not_resent_if_the_reply_may_be_lost(system, open_broker):
    subject = system.subject
    async with (
        open_broker(reply_subject=f"{{{subject}}}:replies") as (broker, subscription),
        broker.create_consumer(subscription) as consumer,
    ):
        system.publish([b"order"])
        consumer.ack(await fetch_message(consumer))
        primary, replica = cut_replication(system.broker, subject)
        primary.kill()

        await reconnect_after_failover(consumer, system.broker, subject, replica)

        assert (await fetch_message(consumer)).payload == b"order"
