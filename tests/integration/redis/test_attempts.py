"""The attempt and failure history of a message survive a nack, a takeover and a change of leader."""

import asyncio
import json

import pytest

from shf.core.models import DeadLetter, FailureHistory
from tests.harness import generate_payloads, wait_until
from tests.harness.consumers import fetch_exactly, run_consumer

FAILURES = FailureHistory(7, 1700000000.25, 1700000009.5, is_poison=True, status=503, reason="status 503")


def get_states(messages):
    return [(message.attempt, message.failures) for message in messages]


def expire_leases(system):
    system.broker.client.delete(system.broker.get_internal_key(system.subject, "leases"))
    system.broker.client.hset(system.broker.get_internal_key(system.subject, "state"), "turn-ends", 0)


async def fetch_as_leader(consumer, count):
    assert await consumer.acquire_leadership()
    messages = await consumer.recover_pending()
    return messages + await fetch_exactly(consumer, count - len(messages))


async def test_nack_preserves_attempt_and_failures_across_consumers_and_crashes(system, open_broker):
    system.publish(generate_payloads(3))
    expected = [(1, None), (1, FAILURES), (4, FAILURES)]
    async with open_broker() as (broker, subscription):
        async with run_consumer(broker, subscription) as consumer:
            originals = await fetch_exactly(consumer, 3)
            for message, state in zip(originals, expected, strict=True):
                message.attempt, message.failures = state
                consumer.nack(message, 0)

        records = system.broker.client.hgetall(system.broker.get_internal_key(system.subject, "records"))
        fields = json.loads(records[originals[2].idempotency_key.encode()].partition(b"\n")[0])
        assert (fields["format"], fields["attempts"]) == (1, 3)
        for _ in range(2):
            async with run_consumer(broker, subscription, should_stop=False) as consumer:
                retries = sorted(await fetch_exactly(consumer, 3), key=lambda message: message.payload)
            assert get_states(retries) == expected
            assert [message.idempotency_key for message in retries] == [
                message.idempotency_key for message in originals
            ]
            expire_leases(system)


async def test_takeover_of_source_entry_counts_no_attempt(system, open_broker):
    system.publish([b"order"])
    async with open_broker() as (broker, subscription):
        for _ in range(3):
            async with run_consumer(broker, subscription, should_stop=False) as consumer:
                assert get_states(await fetch_exactly(consumer, 1)) == [(1, None)]
            expire_leases(system)


async def test_replay_resets_attempt_and_failures(system, open_broker):
    system.publish([b"order"])
    async with open_broker() as (broker, subscription), run_consumer(broker, subscription) as consumer:
        (message,) = await fetch_exactly(consumer, 1)
        message.attempt, message.failures = 4, FAILURES
        await consumer.dead_letter(message, DeadLetter(message, 1, "status 503", 503, b""))
        async with broker.open_dead_letters(subscription) as cursor:
            async for page in cursor:
                await cursor.replay(page)

        assert get_states(await fetch_exactly(consumer, 1)) == [(1, None)]


@pytest.mark.parametrize("should_stop", [True, False], ids=["stop", "crash"])
async def test_next_leader_continues_saved_attempt_and_settling_deletes_it(system, open_broker, should_stop):
    payloads = system.publish(generate_payloads(1500))  # more than one page of pending entries
    async with open_broker(ordering="strict") as (broker, subscription):
        async with run_consumer(broker, subscription, should_stop=should_stop) as consumer:
            messages = await fetch_as_leader(consumer, len(payloads))
            for message in messages[:3]:
                message.attempt, message.failures = 3, FAILURES
                consumer.save_attempt(message)
            for message in messages:
                consumer.requeue(message)
        expire_leases(system)
        system.broker.client.xdel(system.subject, messages[2].sequence)
        del payloads[2]

        async with run_consumer(broker, subscription) as consumer:
            messages = await fetch_as_leader(consumer, len(payloads))
            assert [message.payload for message in messages] == payloads
            assert get_states(messages) == [(3, FAILURES)] * 2 + [(1, None)] * 1497
            consumer.save_attempt(messages[0])
            consumer.ack(messages[0])
            await consumer.dead_letter(messages[1], DeadLetter(messages[1], 1, "status 503", 503, b""))

    assert not system.broker.client.exists(system.broker.get_internal_key(system.subject, "attempts"))


async def test_recover_pending_returns_entries_after_discard_pending(system, open_broker):
    payloads = system.publish(generate_payloads(1500))
    async with (
        open_broker(ordering="strict") as (broker, subscription),
        run_consumer(broker, subscription) as consumer,
    ):
        await fetch_as_leader(consumer, 1200)
        consumer.discard_pending()

        assert [message.payload for message in await fetch_as_leader(consumer, 1500)] == payloads


async def test_renewal_detects_entry_that_another_process_took_over(system, open_broker):
    system.publish(generate_payloads(1500))
    async with (
        open_broker(lease="1s") as (broker, subscription),
        run_consumer(broker, subscription) as consumer,
    ):
        messages = await fetch_exactly(consumer, 1500)
        (group,) = system.broker.list_groups(system.subject)
        system.broker.client.xclaim(system.subject, group, "other", 0, [messages[1200].sequence])

        await asyncio.to_thread(wait_until, lambda: messages[1200].is_ownership_lost)
        assert sum(message.is_ownership_lost for message in messages) == 1
