"""The attempt and failure history of a message survive a retry queue and a republish."""

from shf.core.models import DeadLetter, FailureHistory
from tests.harness import generate_payloads
from tests.harness.consumers import fetch_exactly, run_consumer

FAILURES = FailureHistory(7, 1700000000.25, 1700000009.5, is_poison=True, status=503, reason="status 503")


def get_states(messages):
    return {message.idempotency_key: (message.attempt, message.failures) for message in messages}


def test_attempt_and_failures_survive_nack_and_republish_but_not_replay(run_scenario, monkeypatch):
    # Republish every requeued message.
    monkeypatch.setattr("shf.brokers.rabbitmq.consumer.REPUBLISH_DELIVERY_COUNT", 1)

    async def scenario(client, subscription):
        await client.publish(subscription, None, (), generate_payloads(3))
        async with run_consumer(client, subscription) as consumer:
            messages = await fetch_exactly(consumer, 3)
            for message, state in zip(messages, [(1, None), (1, FAILURES), (4, FAILURES)], strict=True):
                message.attempt, message.failures = state
                consumer.nack(message, 0)
            expected = get_states(messages)
            retries = await fetch_exactly(consumer, 3)
            assert get_states(retries) == expected
            await consumer.flush()
            # Otherwise --drain would wait for the retries of attempt 1.
            assert consumer._delay_queues.in_transit_count == 0

        async with run_consumer(client, subscription) as consumer:
            copies = await fetch_exactly(consumer, 3)
            assert get_states(copies) == expected
            assert not any(copy.is_retry for copy in copies)

            message = max(copies, key=lambda copy: copy.attempt)
            await consumer.dead_letter(message, DeadLetter(message, 1, "status 503", 503, b""))
            async with client.open_dead_letters(subscription) as cursor:
                async for page in cursor:
                    await cursor.replay(page)
            assert get_states(await fetch_exactly(consumer, 1)) == {message.idempotency_key: (1, None)}

    run_scenario(scenario)
