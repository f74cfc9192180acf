"""The child process of descriptors.py. Usage: descriptors_child.py CONFIG_PATH"""

import asyncio
import contextlib
import os
import resource
import sys
from pathlib import Path

import uvloop

from shf.brokers import create_broker
from shf.brokers.errors import BrokerError
from shf.config import load_config


@contextlib.contextmanager
def exhaust_descriptors():
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            while True:
                stack.callback(os.close, os.dup(1))
        yield


async def connect_and_fetch(consumer):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    "localhost".encode("idna")  # loads the codec, so that the failure comes from the resolver
    with exhaust_descriptors():
        try:
            await consumer.connect()
        except BrokerError as error:
            print(error)
    while True:
        with contextlib.suppress(BrokerError):
            await consumer.connect()
            break
        await asyncio.sleep(0.05)
    task = asyncio.create_task(consumer.run())
    with exhaust_descriptors():
        (message,) = await consumer.fetch(1)
        consumer.ack(message)
        await consumer.flush()
    print(message.payload.decode())
    task.cancel()
    await asyncio.wait([task])


async def main(config_path):
    config = load_config(config_path)
    (subscription,) = config.subscriptions
    async with (
        create_broker(subscription.broker, config) as broker,
        broker.create_consumer(subscription) as consumer,
    ):
        await connect_and_fetch(consumer)


if __name__ == "__main__":
    uvloop.run(main(Path(sys.argv[1])))
