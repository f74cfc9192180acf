"""Shutdown cancels broker calls. If a client library swallowed that, the caller would loop forever."""

import asyncio
import random
from contextlib import asynccontextmanager
from time import monotonic

import pytest
import uvloop

from shf.brokers import create_broker
from shf.config import parse_config
from tests.harness.waiting import DEFAULT_TIMEOUT

ITERATION_COUNT = 150
INITIAL_MAX_DELAY = 0.015


@asynccontextmanager
async def prepare_first_connect(config, _consumer):
    async with (
        create_test_broker(config) as broker,
        broker.create_consumer(config.subscriptions[0]) as consumer,
    ):
        yield consumer.connect()


@asynccontextmanager
async def prepare_reconnect(_config, consumer):
    yield consumer.connect()


@asynccontextmanager
async def prepare_heartbeat_exchange(config, _consumer):
    async with create_test_broker(config) as broker:
        yield broker.exchange_heartbeats(asyncio.Queue(), lambda _: None)


@asynccontextmanager
async def prepare_get_backlog(_config, consumer):
    yield consumer.get_backlog()


def create_test_broker(config):
    return create_broker(config.subscriptions[0].broker, config)


async def cancel_after(seconds, call):
    task = asyncio.create_task(call)
    deadline = monotonic() + seconds
    while monotonic() < deadline and not task.done():  # noqa: ASYNC110 - a timer is too coarse
        await asyncio.sleep(0)
    if not task.cancel():
        task.result()  # raises if an earlier cancellation has broken the connection
        return "already completed"
    await asyncio.wait([task], timeout=DEFAULT_TIMEOUT)
    return "cancelled" if task.cancelled() else "not cancelled"


@pytest.mark.parametrize(
    "prepare_call",
    [prepare_first_connect, prepare_reconnect, prepare_heartbeat_exchange, prepare_get_backlog],
)
def test_call_cancelled_at_any_time_raises_cancelled_error(system, prepare_call):
    system.publish([b"waiting"])
    system.configure()
    config = parse_config(system.shf.config_path.read_text())
    rng = random.Random(1)

    async def cancel_repeatedly():
        async with (
            create_test_broker(config) as broker,
            broker.create_consumer(config.subscriptions[0]) as consumer,
        ):
            await consumer.connect()
            outcomes, max_delay = [], INITIAL_MAX_DELAY
            for _ in range(ITERATION_COUNT):
                async with prepare_call(config, consumer) as call:
                    outcomes.append(await cancel_after(rng.uniform(0, max_delay), call))
                assert outcomes[-1] != "not cancelled"
                # Adapt to the call's duration, to cancel in every phase. The heartbeat call never returns.
                if prepare_call is not prepare_heartbeat_exchange:
                    max_delay *= 0.8 if outcomes[-1] == "already completed" else 1.05
            return outcomes

    assert "cancelled" in uvloop.run(cancel_repeatedly())
