"""The dead-letter cursor, statistics, and malformed records in Redis."""

import json

from shf.brokers import record
from shf.brokers.base import Backlog
from shf.core.models import DeadLetter, Message
from tests.harness import generate_payloads
from tests.harness.consumers import get_counts


def build_record(payload, **field_overrides):
    dead_letter = DeadLetter(Message("orders", b"", [], "1-0", None, "key", 1), 1, "status 400", 400, b"")
    return b"%b\n%b" % (
        json.dumps(json.loads(record.encode(dead_letter)) | field_overrides).encode(),
        payload,
    )


def add_dead_letters(system, records):
    """Return their IDs. The subscription's consumer group must exist."""
    key = system.broker.get_internal_key(system.subject, "dead")
    return [system.broker.client.xadd(key, {"record": raw_record}).decode() for raw_record in records]


async def test_cursor_returns_each_existing_dead_letter_once(system, open_broker):
    async with open_broker() as (broker, subscription):
        await broker.create_consumer(subscription).connect()
        expected_ids = add_dead_letters(system, map(build_record, generate_payloads(1100)))

        pages = []
        async with broker.open_dead_letters(subscription) as cursor:
            async for page in cursor:
                pages.append(page)
                await cursor.delete(page[::2])
                add_dead_letters(system, [build_record(b"added during the iteration")])

    assert len(pages) > 1
    assert [dead_letter.id for page in pages for dead_letter in page] == expected_ids


async def test_cursor_selects_by_id_and_ends_with_its_context(system, open_broker):
    async with open_broker() as (broker, subscription):
        await broker.create_consumer(subscription).connect()
        ids = add_dead_letters(system, map(build_record, generate_payloads(3)))

        async with broker.open_dead_letters(
            subscription, [ids[2], "invalid", "1-1", ids[1], ids[1]]
        ) as cursor:
            pages = aiter(cursor)
            assert [dead_letter.id for dead_letter in await anext(pages)] == [ids[1]]

        assert await anext(pages, None) is None


async def test_get_stats_matches_validate_and_creates_nothing(system, open_broker):
    client = system.broker.client
    for second in 1, 2:
        client.xadd(system.subject, {"data": second}, id=f"{second}000-0")
    async with open_broker() as (broker, subscription):
        assert get_counts(await broker.get_stats(subscription)) == (Backlog(2, 0), None, 0)
        assert (await broker.validate(subscription)).backlog == Backlog(2, 0)
        assert (client.keys(), client.xinfo_groups(system.subject)) == ([system.subject.encode()], [])

        await broker.create_consumer(subscription).connect()
        add_dead_letters(system, [build_record(b"order")])
        assert get_counts(await broker.get_stats(subscription)) == (Backlog(2, 0), 10**9, 1)


def test_malformed_dead_letter_is_listed_as_unreadable_and_can_be_deleted(system):
    system.drain()
    malformed_records = [build_record(b"", response=None), build_record(b"", died=10**30)]
    ids = add_dead_letters(system, [*malformed_records, build_record(b"valid")])

    reasons = [dead_letter["reason"].partition(":")[0] for dead_letter in system.list_dead_letters()]
    assert reasons == ["unreadable", "unreadable", "status 400"]
    system.run_dead_command("delete", *ids[:2], "--yes")
    assert [dead_letter["id"] for dead_letter in system.list_dead_letters()] == ids[2:]


def test_malformed_replays_and_retries_do_not_stop_delivery(system, endpoint):
    daemon = system.start()
    key = system.broker.get_internal_key(system.subject, "again")
    malformed_fields = [{"response": None}, {"attempts": "1"}, {"subject": 1}, {"key": "\ud800"}]
    for entry_type in "replay", "retry":
        for fields in malformed_fields:
            system.broker.client.xadd(
                key, {entry_type: "key", "record": build_record(b"malformed", **fields)}
            )
    daemon.wait_for_log("replay cannot be read", count=2 * len(malformed_fields))

    endpoint.wait_for_delivery(system.publish([b"order"]))
    assert endpoint.bodies == [b"order"]


def test_dead_letter_with_non_utf8_idempotency_key_is_replayed_and_retried(system, endpoint):
    endpoint.respond = lambda request: 500 if request.occurrence == 1 else 200
    system.drain()
    add_dead_letters(system, [build_record(b"order", key="key-\udcff")])

    system.run_dead_command("replay", "--all")
    system.drain()

    assert [request.idempotency_key for request in endpoint.requests] == ["key-%FF"] * 2
