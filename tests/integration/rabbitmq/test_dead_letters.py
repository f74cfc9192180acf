"""The dead-letter cursor: its lock, its channels and its unacked messages."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

import pytest

from shf.brokers import record
from shf.brokers.rabbitmq.publisher import Publisher
from shf.brokers.rabbitmq.queue_browser import QueueBrowser
from shf.core.models import DeadLetter, Message
from tests.harness import generate_payloads, wait_until
from tests.harness.consumers import fetch_exactly, run_consumer

DEAD_LETTER_COUNT = 100


def count_channels(broker):
    return int(broker.server.evaluate("length(rabbit_channel:list_local())"))


def list_lock_queues(broker):
    return [name for name in broker.list_queues() if name.endswith(".lock")]


def start_with_dead_letters(system, count):
    system.endpoint.respond = 400
    system.publish(generate_payloads(count))
    system.start(dead_letter={"on_status": [400]})
    system.wait_until_finished()


async def store_dead_letters(client, subscription):
    await client.publish(subscription, None, (), generate_payloads(DEAD_LETTER_COUNT))
    async with run_consumer(client, subscription) as consumer:
        for index, message in enumerate(await fetch_exactly(consumer, DEAD_LETTER_COUNT)):
            await consumer.dead_letter(message, DeadLetter(message, index, "status 400", 400, b""))


async def read_payloads(client, subscription):
    async with client.open_dead_letters(subscription) as cursor:
        return [dead_letter.message.payload async for page in cursor for dead_letter in page]


def test_api_requests_that_need_only_some_dead_letters_release_lock(system, admin):
    start_with_dead_letters(system, DEAD_LETTER_COUNT)

    listing = admin.get("/api/dead").json()
    assert listing["more"]
    assert not list_lock_queues(system.broker)

    assert admin.get("/api/dead/letter", id=listing["letters"][0]["id"]).is_success
    assert not list_lock_queues(system.broker)
    assert len(system.list_dead_letters()) == DEAD_LETTER_COUNT


def test_api_replay_leaves_no_channel_open(system, endpoint, admin):
    start_with_dead_letters(system, 5)
    ids = [dead_letter["id"] for dead_letter in system.list_dead_letters()]
    endpoint.respond = 200
    channel_count = count_channels(system.broker)

    for dead_letter_id in ids:
        assert admin.post("/api/dead/replay", id=dead_letter_id).json() == {"replayed": 1}

    wait_until(lambda: count_channels(system.broker) <= channel_count, timeout=10)


def test_concurrent_api_requests_and_command_each_read_every_dead_letter_once(system, admin):
    start_with_dead_letters(system, 300)

    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(admin.get, "/api/dead/count") for _ in range(4)]
        ids = [dead_letter["id"] for dead_letter in system.list_dead_letters()]

    assert [future.result().json()["count"] for future in futures] == [300] * 4
    assert len(ids) == len(set(ids)) == 300


def test_cursor_left_early_releases_lock_and_preserves_order(run_scenario, broker):
    async def scenario(client, subscription):
        await store_dead_letters(client, subscription)
        async with client.open_dead_letters(subscription) as cursor:
            async for page in cursor:
                await cursor.delete(page[:1])
                break
        assert not await asyncio.to_thread(list_lock_queues, broker)
        return await read_payloads(client, subscription)

    assert run_scenario(scenario) == generate_payloads(DEAD_LETTER_COUNT)[1:]


@pytest.mark.parametrize(("is_distinguishable", "expected_count"), [(True, 1), (False, 2)])
def test_cursor_deletes_second_copy_unless_it_may_be_a_redelivery(
    run_scenario, monkeypatch, is_distinguishable, expected_count
):
    if not is_distinguishable:
        monkeypatch.setattr("shf.brokers.rabbitmq.dead_letters.COPY_HEADER", "absent")

    async def scenario(client, subscription):
        await client.publish(subscription, None, (), [b"order"])
        async with run_consumer(client, subscription) as consumer:
            (message,) = await fetch_exactly(consumer, 1)
            dead_letter = DeadLetter(message, 1, "status 400", 400, b"")
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(consumer, "ack", lambda _: None)  # as if the confirm were lost
                await consumer.dead_letter(message, dead_letter)
            await consumer.dead_letter(message, dead_letter)
        return await read_payloads(client, subscription), (
            await client.get_stats(subscription)
        ).dead_letter_count

    assert run_scenario(scenario) == ([b"order"], expected_count)


def test_cursor_left_by_exception_keeps_deletions_and_requeues_the_rest(run_scenario):
    async def delete_and_raise(client, subscription):
        async with client.open_dead_letters(subscription) as cursor:
            async for page in cursor:
                await cursor.delete(page[:1])
                raise ValueError("caller failed")

    async def scenario(client, subscription):
        await store_dead_letters(client, subscription)
        with pytest.raises(ValueError, match="caller failed"):
            await delete_and_raise(client, subscription)
        return await read_payloads(client, subscription)

    assert sorted(run_scenario(scenario)) == generate_payloads(DEAD_LETTER_COUNT)[1:]


@pytest.mark.parametrize("is_repeated", [False, True], ids=["canceled once", "canceled repeatedly"])
def test_cursor_canceled_at_any_time_releases_lock_channels_and_messages(run_scenario, broker, is_repeated):
    async def scenario(client, subscription):
        await store_dead_letters(client, subscription)
        started_at = monotonic()
        await read_payloads(client, subscription)
        scan_duration = monotonic() - started_at
        for percent in range(0, 100, 5):
            task = asyncio.create_task(read_payloads(client, subscription))
            await asyncio.sleep(scan_duration * percent / 100)
            while task.cancel():
                await asyncio.wait([task], timeout=0.001 if is_repeated else None)

            assert (await client.get_stats(subscription)).dead_letter_count == DEAD_LETTER_COUNT
            assert not await asyncio.to_thread(list_lock_queues, broker)
        await asyncio.to_thread(wait_until, lambda: count_channels(broker) == 1, timeout=5)  # of `publish`
        return await read_payloads(client, subscription)

    assert sorted(run_scenario(scenario)) == generate_payloads(DEAD_LETTER_COUNT)


def test_delete_distinguishes_dead_letters_that_share_message_id(system):
    system.drain(dead_letter={"on_status": [400]})
    (queue,) = (name for name in system.broker.list_queues() if name.endswith(".dead"))
    message = Message("orders", b"order", [], None, None, "key", 1)
    records = [record.encode(DeadLetter(message, 1, "rejected", status, b"")) for status in (400, 400, 422)]
    system.broker.publish_many(queue, records, message_id="same")

    assert "Deleted 2" in system.run_dead_command("delete", "--status", 400, "--yes").stdout

    assert [dead_letter["status"] for dead_letter in system.list_dead_letters()] == [422]


@pytest.mark.parametrize(("message_count", "size"), [(1408, 33_000), (3000, 8)])
def test_partial_deletion_over_many_pages_keeps_the_order(run_scenario, broker, message_count, size):
    async def browse(client, should_delete):
        publisher, indexes = Publisher(client._publish_connection), []
        async with QueueBrowser(
            queue, client._topology, publisher, client._get_queue_lock(queue)
        ).open() as browser:
            while page := await browser.read_page():
                indexes += [int(delivery.body) for delivery in page]
                await browser.ack(
                    {delivery.delivery_tag for delivery in page if should_delete(int(delivery.body))}
                )
        return indexes

    async def scenario(client, _subscription):
        await browse(client, lambda index: index % 4)
        return await browse(client, lambda _: False)

    queue = broker.create_subject()
    broker.publish_many(queue, (b"%*d" % (size, index) for index in range(message_count)))

    assert run_scenario(scenario) == list(range(0, message_count, 4))
