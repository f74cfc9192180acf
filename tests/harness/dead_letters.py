"""Accesses the dead letters of a `SystemUnderTest` from the test's own process."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from shf.brokers import create_broker
from shf.config import load_config
from shf.core.models import DeadLetter
from tests.harness.consumers import fetch_exactly, run_consumer
from tests.harness.waiting import DEFAULT_TIMEOUT


def run_in_thread(function, *arguments):
    """Call `function` in a thread without a running event loop, which `asyncio.run` requires."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments).result()


def run_with_broker(system, scenario):
    """Return the result of `await scenario(broker, subscription)`, for the first subscription."""
    config = load_config(system.shf.config_path)
    subscription = config.subscriptions[0]

    async def run_scenario():
        async with asyncio.timeout(4 * DEFAULT_TIMEOUT), create_broker(subscription.broker, config) as broker:
            return await scenario(broker, subscription)

    return asyncio.run(run_scenario())


def store_dead_letters(system, payloads, dead_lettered_at):
    """Publish `payloads` and dead-letter them with that timestamp. No daemon may be consuming."""
    system.publish(payloads)

    async def dead_letter_all(broker, subscription):
        async with run_consumer(broker, subscription) as consumer:
            for _ in payloads:
                (message,) = await fetch_exactly(consumer, 1)
                dead_letter = DeadLetter(message, dead_lettered_at, "status 400", 400, b"")
                await consumer.dead_letter(message, dead_letter)

    run_with_broker(system, dead_letter_all)
