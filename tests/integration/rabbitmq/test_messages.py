"""Decoding of AMQP properties and headers, including malformed and oversized ones."""

import json
import random
from datetime import UTC, datetime

import pamqp.decode
import pamqp.encode
import pamqp.header
import pytest
from pamqp.commands import Basic

from shf.brokers.rabbitmq.client import MAX_HEADER_DEPTH, patch_pamqp
from shf.brokers.rabbitmq.headers import decode_headers
from shf.core.encoding import encode
from tests.harness import generate_payloads


def test_message_without_id_keeps_random_idempotency_key_across_retries(system, endpoint, monkeypatch):
    monkeypatch.setitem(Basic.Properties.flags, "message_id", 0)  # aiormq would generate one
    monkeypatch.setattr(Basic.Properties, "__slots__", ["delivery_mode"])
    endpoint.respond = lambda request: 500 if request.attempt == 1 else 200
    system.publish([b"the same"] * 2)

    system.drain()

    keys = sorted(request.idempotency_key for request in endpoint.requests)
    assert keys[0] == keys[1] != keys[2] == keys[3]
    assert len(keys[0].partition("-")[2]) == 32


def test_only_equal_payloads_with_one_message_id_share_an_idempotency_key(system, endpoint):
    system.broker.publish_many(system.subject, [b"a", b"b", b"c", b"a"], message_id="same")

    system.drain()

    keys = {(request.body, request.idempotency_key) for request in endpoint.requests}
    assert (len(endpoint.requests), len(keys), len({key for _, key in keys})) == (4, 3, 3)


def test_only_content_codings_are_sent_as_content_encoding(system, endpoint):
    expected_headers = {
        "UTF-8": None,
        "binary": None,
        "gzip": "gzip",
        "gzip:UTF-8": "gzip",
        "br, zstd": "br, zstd",
    }
    for value in expected_headers:
        system.broker.publish_many(system.subject, [value.encode()], content_encoding=value)

    system.drain()

    headers = {
        request.body.decode(): request.headers.get("content-encoding") for request in endpoint.requests
    }
    assert headers == expected_headers


def test_named_properties_are_headers_of_every_attempt(system, endpoint):
    system.broker.publish_many(
        system.subject,
        [b"order"],
        {"amqp-type": "forged"},
        message_type="paid",
        correlation_id="7",
        app_id="shop",
    )
    endpoint.respond = lambda request: 500 if request.attempt == 1 else 200

    system.drain(headers=["Amqp-Type", "Amqp-Correlation-Id", "Amqp-Reply-To"])

    assert [
        {name: value for name, value in request.headers.items() if name.startswith("amqp-")}
        for request in endpoint.requests
    ] == [{"amqp-type": "paid", "amqp-correlation-id": "7"}] * 2


def test_redelivery_has_the_headers_of_its_original():
    redelivery = Basic.Properties(headers={"a": 1, "x-delivery-count": 1, "x-acquired-count": 2})

    assert decode_headers(redelivery) == decode_headers(Basic.Properties(headers={"a": 1})) == [("a", "1")]


def test_malformed_properties_are_delivered_identically_on_each_attempt(system, endpoint, monkeypatch):
    other_queue = system.broker.create_subject()
    microseconds = 1_700_000_000_000_000
    monkeypatch.setitem(pamqp.encode.METHODS, "timestamp", lambda _: microseconds.to_bytes(8))
    monkeypatch.setitem(pamqp.encode.METHODS, "shortstr", lambda text: bytes([len(text)]) + encode(text))
    headers = {"CC": [other_queue], "n": 7, "raw": bytearray(b"\xff"), "shf-origin": "[", "x-retry-count": 9}
    system.broker.publish_many(
        system.subject, [b"odd"], headers, content_type="text/\udcfe", timestamp=1, user_id="guest"
    )
    endpoint.respond = lambda request: 500 if request.attempt == 1 else 200

    system.drain(headers=["n", "raw"])

    first, second = (request.headers for request in endpoint.requests)
    assert (first["n"], first["raw"], first["content-type"]) == ("7", "%FF", "text/%FE")
    assert first["stan-timestamp"] == f"{microseconds}000"
    assert second == first | {"shf-attempt": "2"}
    assert system.broker.count_ready(other_queue) == 1


def prefix_length(data):
    return len(data).to_bytes(4) + data


def generate_random_bytes(size):
    return bytearray(random.Random(0).randbytes(size))


def test_deeply_nested_headers_and_invalid_retry_count_are_delivered(system, endpoint, monkeypatch):
    origin = {"queue": system.subject, "subject": "s", "key": "k", "published": None, "headers": []}
    system.publish([b"forged"], {"shf-origin": json.dumps(origin), "x-retry-count": "9" * 30})
    nested_value = b"V"
    for _ in range(1000):
        nested_value = b"A" + prefix_length(b"F" + prefix_length(b"\x01k" + nested_value))
    table, encode_table = prefix_length(b"\x01n" + nested_value + b"\x01zb\x07"), pamqp.encode.field_table
    monkeypatch.setitem(
        pamqp.encode.METHODS, "table", lambda fields: table if "deep" in fields else encode_table(fields)
    )
    system.publish([b"deep"], {"deep": True})
    monkeypatch.undo()
    endpoint.respond = lambda request: 500 if request.occurrence == 1 else 200

    system.drain(headers=["n", "z"], retry={"schedule": ["10ms"]})

    assert sorted(endpoint.delivered) == [b"deep", b"forged"]
    headers = next(request.headers for request in endpoint.requests if request.body == b"deep")
    assert (headers["n"].count("["), headers["z"]) == (MAX_HEADER_DEPTH // 2, "7")


def test_table_decoder_never_raises_on_random_bytes():
    patch_pamqp()
    generator = random.Random(0)
    for _ in range(5000):
        table = prefix_length(bytes(generator.choices(b"tbBsuIilLfdDSATFVx?\xff\1\1\1" + bytes(12), k=40)))
        assert pamqp.decode.by_type(table, "table")[0] == len(table)


def test_header_decoder_accepts_random_property_values():
    patch_pamqp()
    generator = random.Random(0)
    type_codes = [bytes([type_code]) for type_code in b"tbBsuIilLfdDSATFVx"]
    values = {
        "octet": lambda: generator.randbytes(1),
        "timestamp": lambda: generator.randbytes(8),
        "shortstr": lambda: bytes([size := generator.randrange(6)]) + generator.randbytes(size),
        "table": lambda: prefix_length(
            b"\1k" + generator.choice(type_codes) + generator.randbytes(generator.randrange(10))
        ),
    }
    flags = sum(Basic.Properties.flags.values()).to_bytes(2)
    for _ in range(5000):
        properties = [values[Basic.Properties.amqp_type(name)]() for name in Basic.Properties.__slots__]
        header = pamqp.header.ContentHeader()

        header.unmarshal(bytes(12) + flags + b"".join(properties))

        assert encode(header.properties.cluster_id) == properties[-1][1:]


@pytest.mark.parametrize("has_max_body", [True, False], ids=["largest body", "largest headers"])
def test_message_with_long_headers_is_retried_dead_lettered_and_replayed(system, endpoint, has_max_body):
    body = bytes(generate_random_bytes(system.broker.max_payload if has_max_body else 10))
    system.publish(
        [body], {"long": "я" * 60_000 if has_max_body else generate_random_bytes(130_000), "short": "kept"}
    )
    endpoint.respond = lambda request: 500 if request.occurrence < 3 else 200

    process = system.drain(headers=["short"], retry={"max_attempts": 2})
    system.run_dead_command("replay", "--all")
    system.drain()

    assert not process.get_logs("retries cannot be stored")
    assert [request.attempt for request in endpoint.requests] == [1, 2, 1]
    assert {(request.body, request.headers["short"]) for request in endpoint.requests} == {(body, "kept")}


def test_oversized_retry_waits_in_memory_and_does_not_block_other_messages(system, endpoint):
    endpoint.respond = lambda request: 400 if len(request.body) > 100 and request.attempt == 1 else 200
    large_bodies = system.publish(
        [bytes(system.broker.max_payload)], {"long": generate_random_bytes(130_000)}
    )
    daemon = system.start(concurrency=1, retry={"schedule": ["1h"]})
    daemon.wait_for_log("retries cannot be stored")

    endpoint.wait_for_delivery(system.publish(generate_payloads(5)))

    daemon.stop()
    assert endpoint.bodies.count(large_bodies[0]) == 1
    system.wait_until_unfinished(1)


def test_timestamp_of_cloudevents_attribute_is_rfc_3339():
    properties = Basic.Properties(headers={"cloudEvents_time": datetime(2027, 1, 2, 3, 4, 5, tzinfo=UTC)})

    assert decode_headers(properties) == [("cloudEvents_time", "2027-01-02T03:04:05+00:00")]
