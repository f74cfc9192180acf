"""`history`: a record of each attempt, on the brokers that support it."""

import json
import os

import pytest

from tests.harness import Response, wait_until


@pytest.fixture(params=["nats", "redis"])
def broker_kind(request):
    return request.param


def list_attempts(system, *options):
    return system.shf.run("history", system.NAME, "--json", *options).json_lines


def encode_orders(*order_ids):
    return [json.dumps({"order_id": order_id}).encode() for order_id in order_ids]


def test_attempts_of_a_message_are_found_by_id_key_and_sequence(system, endpoint):
    statuses = iter([409, 422, 200])
    endpoint.respond = lambda request: Response(
        next(statuses) if b"8812" in request.body else 200, b"hunter2 \xff" + b"x" * 2000
    )
    system.publish([*encode_orders(8812, "skip", "other"), b'{"payload": "private"}'])
    system.drain(
        history={"id": "json.order_id"},
        filter="json.order_id | default(0) != 'skip'",
        headers={"X-Token": "hunter2"},
        dead_letter={"on_status": [422]},
    )
    system.run_dead_command("replay", "--all")
    system.drain()

    attempts = list_attempts(system, "--id", "8812")

    assert [(item["attempt"], item["outcome"], item["status"]) for item in attempts] == [
        (1, "failed", 409),
        (2, "dead", 422),
        (1, "delivered", 200),
    ]
    assert {item["response"] for item in attempts} == {"*** \ufffd" + "x" * 1019}
    assert all(item["duration"] > 0 and item["subject"] == system.subject for item in attempts)
    assert list_attempts(system, "--sequence", attempts[0]["sequence"]) == attempts
    assert (
        list_attempts(system, "--id", endpoint.get_requests(b'{"order_id": 8812}')[0].idempotency_key)
        == attempts
    )
    assert list_attempts(system, "--status", "4xx") == attempts[:2]
    assert [item["outcome"] for item in list_attempts(system, "--id", "skip")] == ["filtered"]
    assert list_attempts(system, "--id", "881") == list_attempts(system, "--until", "1h") == []
    all_attempts = list_attempts(system, "--since", "1h")
    assert [item["time"] for item in all_attempts] == sorted(item["time"] for item in all_attempts)
    assert len(all_attempts) == 6
    assert sum(item["id"] == item["key"] for item in all_attempts) == 1
    assert "private" not in str(all_attempts)


def test_each_message_of_many_batches_has_a_record(system):
    system.publish(encode_orders(*range(3000)))

    system.drain(history={"id": "json.order_id"}, batch={"max_messages": 100})

    assert sorted(int(item["id"]) for item in list_attempts(system)) == list(range(3000))
    assert len(list_attempts(system, "--id", "2999")) == 1


def test_oldest_records_are_deleted_at_max_bytes_and_after_keep(system, endpoint):
    endpoint.respond = lambda _: Response(200, os.urandom(512).hex().encode())
    system.publish(encode_orders(*range(3000)))

    system.drain(history={"id": "json.order_id", "max_bytes": "1MiB"})

    assert 500 < len(list_attempts(system)) < 2100
    assert [len(list_attempts(system, "--id", order_id)) for order_id in ("0", "2999")] == [0, 1]
    system.configure(history={"keep": "1s"})
    wait_until(lambda: list_attempts(system) == [])


@pytest.mark.worker_policy
def test_response_that_fails_by_its_body_keeps_its_status(system):
    system.publish([b"order"])

    system.drain(history={}, healthy_when="response.text", retry={"max_attempts": 1})

    assert [(item["outcome"], item["status"]) for item in list_attempts(system)] == [("dead", 200)]


@pytest.mark.worker_policy
def test_subscription_without_history_is_an_error(system):
    system.configure()

    assert "add history" in system.shf.run("history", system.NAME, expect=2).stderr
