"""A full store rejects every publish, and on a work-queue stream only acks free space."""

import asyncio
import base64
import json
from contextlib import suppress
from time import monotonic

import pytest
from structlog.testing import capture_logs

from tests.harness import SystemUnderTest, generate_payloads
from tests.harness.consumers import fetch_exactly
from tests.harness.nats_client import NatsError
from tests.integration.nats.helpers import FAILURES, find_stream, run_consumer, stop_consumer
from tests.integration.request_queue.helpers import configure_queue, publish_requests

LEASE = 1.0
ORDERED = {"ordering": "strict", "lease": f"{LEASE:g}s"}
ACCOUNT_LIMIT_CONFIG = """
accounts { A { jetstream { max_file: 1MB }, users: [{user: app, password: app-password}] } }
no_auth_user: app
"""


@pytest.fixture
def system(create_system, endpoint, shf, request):
    is_account_limit = getattr(request, "param", "server") == "account"
    broker = (
        create_system(ACCOUNT_LIMIT_CONFIG)
        if is_account_limit
        else create_system(jetstream="max_file_store: 1MB")
    ).broker
    broker.add_stream("FILLER", ["filler"])
    return SystemUnderTest(broker, endpoint, shf, broker.create_subject(retention="workqueue"))


def fill_store(system):
    for size in (100_000, 5000, 200, 1):
        with system.broker.connect() as client, suppress(NatsError):
            while True:
                client.request("filler", b"x" * size)


def publish_legacy_claim(system):
    """Try to acquire the lease as a release without the fallback claim does."""
    stream = find_stream(system, "SHF_TURN_")
    info = system.broker.get_stream_info(stream)
    headers = {"Nats-Expected-Last-Subject-Sequence": str(info["state"]["last_seq"])}
    with system.broker.connect() as client:
        client.request(
            info["config"]["subjects"][0], json.dumps({"holder": "0" * 16, "lease": LEASE}), headers
        )


async def poll_leadership(consumers, duration):
    """Return the indexes of the consumers that became leader. Fail if two leases overlap."""
    lease_deadlines = {}
    deadline = monotonic() + duration
    while (started_at := monotonic()) < deadline:
        results = await asyncio.gather(*(consumer.acquire_leadership() for consumer in consumers))
        lease_deadlines |= {index: started_at + LEASE for index, is_leader in enumerate(results) if is_leader}
        assert sum(lease_deadline > monotonic() for lease_deadline in lease_deadlines.values()) <= 1
        await asyncio.sleep(LEASE / 20)
    return set(lease_deadlines)


@pytest.mark.parametrize("system", ["server", "account"], indirect=True)
def test_ordered_subscription_drains_when_started_on_full_store(system, endpoint):
    bodies = system.publish(generate_payloads(20))
    fill_store(system)

    system.drain(**ORDERED)

    assert endpoint.bodies == bodies


def test_request_queue_drains_on_full_store(system, endpoint):
    publish_requests(system, "first", "second")
    fill_store(system)
    configure_queue(system, keep_responses="1h")

    system.shf.run("--drain", timeout=30)

    assert len(endpoint.requests) == 2
    assert system.unfinished_count == 0


def test_leader_keeps_lease_while_store_fills_and_empties(system):
    async def run():
        async with run_consumer(system, **ORDERED) as leader, run_consumer(system, **ORDERED) as follower:
            assert await leader.acquire_leadership()
            fill_store(system)
            assert await poll_leadership([follower, leader], 1.5 * LEASE) == {1}
            system.broker.call_api("STREAM.PURGE.FILLER")
            with pytest.raises(NatsError, match="10054"):
                publish_legacy_claim(system)
            assert not await follower.acquire_leadership()
            assert await leader.acquire_leadership()
            stored = system.broker.call_api(f"STREAM.MSG.GET.{find_stream(system, 'SHF_TURN_')}", seq=2)[
                "message"
            ]
            assert json.loads(base64.b64decode(stored["data"])).keys() == {"holder", "lease"}
            await leader.release_leadership()
            publish_legacy_claim(system)

    asyncio.run(run())


def test_one_of_concurrent_claimants_leads_on_full_store_and_is_replaced(system):
    async def run():
        async with run_consumer(system, **ORDERED) as first, run_consumer(system, **ORDERED) as second:
            consumers = [first, second]
            (leader_index,) = await poll_leadership(consumers, 1.6 * LEASE)
            await consumers.pop(leader_index).release_leadership()
            assert await poll_leadership(consumers, 1.6 * LEASE) == {0}

    fill_store(system)
    asyncio.run(run())


def test_full_store_falls_back_to_delivery_count_and_logs_once(system):
    async def run():
        async with run_consumer(system) as consumer:
            for attempt in (1, 2, 3):
                (message,) = await fetch_exactly(consumer, 1)
                assert message.attempt == attempt
                message.attempt, message.failures = attempt + 1, FAILURES
                consumer.nack(message, 0)
            await stop_consumer(consumer)
        assert [entry["event"] for entry in logs] == ["cannot record attempts"]
        async with run_consumer(system) as consumer:
            assert (await fetch_exactly(consumer, 1))[0].attempt == 4

    system.publish([b"order"])
    fill_store(system)
    with capture_logs() as logs:
        asyncio.run(run())


def test_slow_rate_drains_full_store_and_warns_once(system, endpoint):
    bodies = system.publish(generate_payloads(5))
    fill_store(system)

    run = system.drain(rate_limit="1/1m", burst=5)

    assert sorted(endpoint.bodies) == bodies
    assert len(run.get_logs("rate state not stored")) == 1
