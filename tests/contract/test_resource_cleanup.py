"""Closing a broker and a consumer ends all their tasks and closes all their sockets."""

import asyncio
import contextlib
import gc
import os
import time

import pytest
import uvloop

from shf.brokers import create_broker
from shf.config import parse_config
from shf.core.models import DeadLetter
from tests.harness.consumers import fetch_exactly
from tests.harness.ports import HOST
from tests.harness.waiting import DEFAULT_TIMEOUT

# From 0.5 ms to 0.5 s, so that the cancellations interrupt different calls on any machine.
CANCEL_DELAYS = [0.0005 * 1.5**exponent for exponent in range(18)]
# A transport closes its socket in a later iteration of the event loop than its `close` call.
SOCKET_CLOSE_DELAY = 0.05


@pytest.fixture
def config(system):
    system.configure(lease="2s", dead_letter={"on_status": [400]})
    return parse_config(system.shf.config_path.read_text())


def list_open_descriptors():
    """Return (descriptor, inode) pairs, so that a reused descriptor number counts as a new one."""
    descriptors = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # the descriptor of the listing itself is already closed
            descriptors.add((descriptor, os.fstat(descriptor).st_ino))
    return descriptors


@contextlib.asynccontextmanager
async def assert_no_leaks(broker_port):
    # libuv opens a spare descriptor with the first connection of an event loop, and never closes it.
    _, writer = await asyncio.open_connection(HOST, broker_port)
    writer.close()
    await writer.wait_closed()
    initial_tasks, initial_descriptors = asyncio.all_tasks(), list_open_descriptors()
    gc.disable()  # a collection would close leaked sockets and destroy leaked tasks
    try:
        async with asyncio.timeout(DEFAULT_TIMEOUT):
            yield
        assert asyncio.all_tasks() - initial_tasks == set()
        await asyncio.sleep(SOCKET_CLOSE_DELAY)
        assert list_open_descriptors() - initial_descriptors == set()
    finally:
        gc.enable()


async def use_broker(config, run_last_step):
    """Use every part of a broker and a consumer. Await `run_last_step()` while all of them are active."""
    (subscription,) = config.subscriptions
    outgoing_heartbeats, incoming_heartbeats = asyncio.Queue(), asyncio.Queue()
    outgoing_heartbeats.put_nowait(b"heartbeat")
    async with (
        create_broker(subscription.broker, config) as broker,
        broker.create_consumer(subscription) as consumer,
        asyncio.TaskGroup() as task_group,
    ):
        await consumer.connect()
        background_tasks = [
            task_group.create_task(consumer.run()),
            task_group.create_task(
                broker.exchange_heartbeats(outgoing_heartbeats, incoming_heartbeats.put_nowait)
            ),
        ]
        await broker.publish(subscription, None, (), [b"order"] * 6)
        # One message stays owned, and one is never fetched.
        acked_message, nacked_message, *rejected_messages, _ = await fetch_exactly(consumer, 5)
        consumer.ack(acked_message)
        consumer.nack(nacked_message, 3600)
        for message in rejected_messages:
            await consumer.dead_letter(message, DeadLetter(message, time.time_ns(), "rejected", 400, b""))
        await consumer.flush()
        await incoming_heartbeats.get()
        async with broker.open_dead_letters(subscription) as cursor:
            # The cursor is left before its iteration has ended.
            assert await anext(aiter(cursor))
            await run_last_step()
        for task in background_tasks:
            task.cancel()


async def cancel_and_wait(task):
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()  # raises the task's exception, if any
        pytest.fail("the cancellation was swallowed")


def test_normal_exit_leaves_no_task_or_descriptor(system, config):
    async def use_and_exit():
        async with assert_no_leaks(system.broker.ports[0]):
            await use_broker(config, lambda: asyncio.sleep(0))

    uvloop.run(use_and_exit())


def test_cancellation_with_everything_active_leaves_no_task_or_descriptor(system, config):
    async def use_and_cancel():
        reached_last_step = asyncio.Future()

        async def wait_for_cancellation():
            reached_last_step.set_result(None)
            await asyncio.Future()

        async with assert_no_leaks(system.broker.ports[0]):
            task = asyncio.create_task(use_broker(config, wait_for_cancellation))
            await asyncio.wait([task, reached_last_step], return_when=asyncio.FIRST_COMPLETED)
            await cancel_and_wait(task)

    uvloop.run(use_and_cancel())


def test_cancellation_during_any_call_leaves_no_task_or_descriptor(system, config):
    async def cancel_after_each_delay():
        for delay in CANCEL_DELAYS:
            async with assert_no_leaks(system.broker.ports[0]):
                task = asyncio.create_task(use_broker(config, asyncio.Future))
                await asyncio.sleep(delay)
                await cancel_and_wait(task)

    uvloop.run(cancel_after_each_delay())
