"""Batching sends many messages in one request, and a failing message does not affect the others."""

import json

import pytest

from shf.config import BatchConfig
from shf.core.models import Message
from shf.delivery.batch import Batch, count_batchable, get_json_error
from tests.harness import Response, wait_until


def generate_number_payloads(count):
    return [b"%d" % number for number in range(count)]


def get_delivered_numbers(endpoint):
    return sorted(item for body in endpoint.delivered for item in json.loads(body))


def test_only_failing_messages_of_batch_are_dead_lettered(system, endpoint):
    endpoint.respond = lambda request: 500 if 13 in json.loads(request.body) else 200
    system.publish([*generate_number_payloads(40), b"NaN"])

    daemon = system.drain(batch={"max_messages": 20, "max_wait": "1s"}, retry={"max_attempts": 1})

    assert get_delivered_numbers(endpoint) == [number for number in range(40) if number != 13]
    first_headers = endpoint.requests[0].headers
    assert (first_headers["shf-batch-size"], len(set(first_headers["shf-batch-keys"].split(",")))) == (
        "20",
        20,
    )
    assert {request.attempt for request in endpoint.requests} == {1}
    rejected, exhausted = sorted(
        system.list_dead_letters(), key=lambda dead_letter: dead_letter["status"] or 0
    )
    assert ("not JSON" in rejected["reason"], exhausted["status"]) == (True, 500)
    assert len(daemon.get_logs("dead letter")) == 2


def test_batches_for_slow_endpoint_are_full(system, endpoint):
    endpoint.respond = Response(delay=0.5)
    system.publish(generate_number_payloads(3000))

    # On a busy machine, a broker can take longer than the default wait to fill a batch.
    system.start(concurrency=4, batch={"max_messages": 100, "max_wait": "1s"})

    batch_sizes = [len(json.loads(request.body)) for request in endpoint.wait_for_requests(16)]
    assert batch_sizes[8:16] == [100] * 8, "only the first batches, before prefetch has grown, may be smaller"


def test_message_that_causes_503_in_every_batch_does_not_block_others(nats_system, endpoint):
    endpoint.respond = lambda request: (
        503 if any(number % 10 == 5 for number in json.loads(request.body)) else 200
    )
    nats_system.publish(generate_number_payloads(60))

    nats_system.start(batch={"max_messages": 10}, retry={"schedule": ["1h"]})

    wait_until(lambda: len(get_delivered_numbers(endpoint)) >= 54)
    assert get_delivered_numbers(endpoint) == [number for number in range(60) if number % 10 != 5]


def create_messages(*payloads):
    return [Message("s", payload, (), None, None, f"k,{index}", 1) for index, payload in enumerate(payloads)]


def test_ndjson_has_one_line_per_pretty_printed_message():
    batch = Batch(create_messages(b'{\r\n "a": "x\\ny"\n}\n', b"2"), BatchConfig(format="ndjson"))

    assert batch.payload == b'{ "a": "x\\ny"}\n2\n'
    assert dict(batch.headers)["Shf-Batch-Keys"] == "k%2C0,k%2C1"


@pytest.mark.parametrize(("max_bytes", "count"), [(1, 1), (6, 1), (7, 2), (10, 3)])
def test_batch_body_does_not_exceed_max_bytes(max_bytes, count):
    assert count_batchable(create_messages(b"11", b"22", b"33"), BatchConfig(max_bytes=max_bytes)) == count


def test_only_single_complete_json_value_is_batchable():
    assert all(map(get_json_error, [b"", b"1,2", b"1],[2", b"[Infinity]", b'"\xff"', b'"a\nb"']))
    assert not any(map(get_json_error, [b" null\n", b'"\\ud83d"', b"[" * 300 + b"]" * 300]))
