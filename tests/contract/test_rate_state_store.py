"""Each broker stores the last rate state of a subscription, for any process to read."""

import asyncio

from shf.brokers import create_broker
from shf.config import parse_config


def test_concurrent_readers_all_get_last_saved_value(system):
    system.configure()
    config = parse_config(system.shf.config_path.read_text())
    (subscription,) = config.subscriptions

    async def save_and_load():
        brokers = [create_broker(subscription.broker, config) for _ in range(3)]
        stores = [broker.create_rate_state_store(subscription) for broker in brokers]
        try:
            assert await stores[0].load() is None
            for index in range(6):
                value = b"%d" % index
                await asyncio.gather(stores[index % 3].save(value), stores[(index + 1) % 3].load())
                assert await asyncio.gather(*(store.load() for store in stores)) == [value] * 3
        finally:
            for broker in brokers:
                await broker.aclose()

    asyncio.run(save_and_load())
