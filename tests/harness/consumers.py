"""Runs a broker's consumer in the test process."""

import asyncio
from contextlib import asynccontextmanager


@asynccontextmanager
async def run_consumer(broker, subscription, *, should_stop=True):
    """Yield a running consumer. With `should_stop=False` it returns no messages on exit, as in a crash."""
    async with broker.create_consumer(subscription) as consumer:
        await consumer.connect()
        task = asyncio.create_task(consumer.run())
        try:
            yield consumer
            if should_stop:
                await consumer.stop_fetching()
            await consumer.flush()
        finally:
            task.cancel()
            await asyncio.wait([task])


async def fetch_exactly(consumer, count):
    messages = []
    while len(messages) < count:
        messages += await consumer.fetch(count - len(messages))
    return messages


def get_counts(stats):
    """Return the fields of a `BrokerStats` that change with the messages."""
    return stats.backlog, stats.oldest_timestamp, stats.dead_letter_count
