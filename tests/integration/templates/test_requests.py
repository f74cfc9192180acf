"""Filters and templates, through the daemon, on every broker."""

import gzip
import hmac
import json
from base64 import b64encode
from compression import zstd

import pytest

from tests.harness import Response, SystemUnderTest, wait_until

SECRET = "whsec_" + b64encode(bytes(32)).decode()


@pytest.fixture
def nats_system(nats, endpoint, shf):
    return SystemUnderTest(nats, endpoint, shf)


def encode_orders(*orders):
    return [json.dumps(order).encode() for order in orders]


def test_filtered_rendered_and_invalid_messages_and_replay_after_correction(system, endpoint):
    payloads = encode_orders({"id": "a/b", "amount": 200}, {"id": 2, "amount": 1}, {"amount": 300})
    system.publish(payloads, {"Tenant": "acme", "X-Trace-Id": "7", "Other": "hidden"})
    settings = {
        "method": "PUT",
        "filter": "json.amount > 100",
        "headers": ["X-Tenant: {{ headers.tenant }}", "x-trace-*"],
        "body": {"amount": "{{ json.amount }}"},
    }

    process = system.drain(endpoint=endpoint.url + "/{{ json.id }}", **settings)

    (request,) = endpoint.requests
    assert (request.method, request.body) == ("PUT", b'{"amount":200}')
    assert request.path.endswith("/a%2Fb")
    expected_headers = {"content-type": "application/json", "x-tenant": "acme", "x-trace-id": "7"}
    assert expected_headers.items() <= request.headers.items()
    assert "other" not in request.headers
    assert sum(line.get("filtered", 0) for line in process.get_logs("summary")) == 1
    (dead_letter,) = system.list_dead_letters()
    assert "endpoint: undefined value in {{ json.id }}" in dead_letter["reason"]

    system.configure(endpoint=endpoint.url + "/{{ json.id | default('new') }}", **settings)
    system.run_dead_command("replay", "--all")
    system.drain()

    assert [(request.path[-4:], request.body) for request in endpoint.requests[1:]] == [
        ("/new", b'{"amount":300}')
    ]


def test_filtered_messages_take_no_permit(system, endpoint):
    system.publish(encode_orders(*({"id": index} for index in range(1000))))

    system.drain(filter="json.id == 999", rate_limit="1/1s")

    assert endpoint.bodies == [b'{"id": 999}']


@pytest.mark.parametrize(("coding", "module"), [("gzip", gzip), ("zstd", zstd)])
def test_signature_covers_compressed_batch_of_rendered_bodies(nats_system, endpoint, coding, module):
    nats_system.publish(encode_orders({"id": 1}, {"id": 2}))
    batch = {"wrap_key": "rows", "max_messages": 2, "max_wait": "1m"}

    nats_system.drain(body={"n": "{{ json.id }}"}, batch=batch, compression=coding, signing_secrets=[SECRET])

    (request,) = endpoint.requests
    assert request.headers["content-encoding"] == coding
    assert json.loads(module.decompress(request.body)) == {"rows": [{"n": 1}, {"n": 2}]}
    content = (
        f"{request.headers['webhook-id']}.{request.headers['webhook-timestamp']}.".encode() + request.body
    )
    assert (
        request.headers["webhook-signature"]
        == "v1," + b64encode(hmac.digest(bytes(32), content, "sha256")).decode()
    )


def test_response_that_fails_healthy_when_is_retried_and_dead_lettered(nats_system, endpoint):
    endpoint.respond = lambda request: Response(200, request.body)
    nats_system.publish([b'{"ok": true}', b'{"ok": false}', b"<html>"])

    nats_system.drain(healthy_when="response.json.ok", retry={"max_attempts": 2})

    assert sorted(endpoint.bodies) == [b"<html>"] * 2 + [b'{"ok": false}'] * 2 + [b'{"ok": true}']
    reasons = sorted(dead_letter["reason"] for dead_letter in nats_system.list_dead_letters())
    assert [reason.partition("status 200, but ")[2] for reason in reasons] == [
        "healthy-when is false",
        "healthy-when: undefined value in response.json.ok",
    ]


def test_bulk_response_settles_each_message_by_its_item(system, endpoint):
    def respond(request):
        lines = request.body.splitlines()
        items = []
        for action, document in zip(lines[::2], lines[1::2], strict=True):
            statuses = json.loads(document)["statuses"]
            ids = seen_ids.setdefault(document, [])
            ids.append(json.loads(action)["index"]["_id"])
            items.append({"index": {"status": statuses[len(ids) - 1], "error": {"type": "mapping"}}})
        has_errors = any(item["index"]["status"] >= 300 for item in items)
        return Response(200, json.dumps({"errors": has_errors, "items": items}).encode())

    seen_ids = {}
    endpoint.respond = respond
    payloads = system.publish(
        encode_orders({"statuses": [201]}, {"statuses": [429, 201]}, {"statuses": [400]})
    )

    system.drain(batch={"format": "elasticsearch"}, dead_letter={"on_status": [400]})

    assert [len(seen_ids[payload]) for payload in payloads] == [1, 2, 1]
    assert len({document_id for ids in seen_ids.values() for document_id in ids}) == 3
    assert [dead_letter["status"] for dead_letter in system.list_dead_letters()] == [400]


def test_json_ordering_blocks_only_the_failing_key(nats_system, endpoint):
    endpoint.respond = lambda request: 422 if request.body == payloads[0] else 200
    payloads = encode_orders(*({"customer": {"id": name}, "n": n} for n in (1, 2) for name in "ab"))
    nats_system.publish(payloads)
    nats_system.start(ordering="json:customer.id")

    endpoint.wait_for_delivery([payloads[1], payloads[3]])
    wait_until(lambda: len(endpoint.get_requests(payloads[0])) >= 2)

    assert payloads[2] not in endpoint.bodies


def test_rate_limit_reset_header_acts_as_retry_after(nats_system, endpoint):
    endpoint.respond = Response(429, headers={"X-RateLimit-Reset": "30"})
    nats_system.publish([b"order"])

    daemon = nats_system.start(retry={"max": "1m"})

    daemon.wait_for_log("told to wait", wait="30s")


def test_bulk_outage_with_invalid_documents_counts_no_attempt(nats_system, endpoint):
    def respond(request):
        statuses = [400 if b"bad" in line else item_status for line in request.body.splitlines()[1::2]]
        items = [{"index": {"status": status}} for status in statuses]
        return Response(200, json.dumps({"errors": True, "items": items}).encode())

    item_status, endpoint.respond = 429, respond
    nats_system.publish(encode_orders(*({"bad" if n % 10 == 9 else "n": n} for n in range(100))))
    nats_system.start(
        batch={"format": "elasticsearch", "max_messages": 10},
        retry={"max_attempts": 1},
        dead_letter={"on_status": [400]},
        healthy_status=[200, 409],
    )
    endpoint.wait_for_requests(12)
    item_status = 409
    nats_system.wait_until_finished()

    assert [dead_letter["status"] for dead_letter in nats_system.list_dead_letters()] == [400] * 10


def test_response_rule_calls_methods_and_survives_their_errors(nats_system, endpoint):
    endpoint.respond = lambda request: Response(200, request.body)
    nats_system.publish([b'{"ok": {"a": 1}}', b'{"ok": [1]}'])

    nats_system.drain(healthy_when="response.json.get('ok').pop('a')", retry={"max_attempts": 1})

    assert [dead_letter["position"] for dead_letter in nats_system.list_dead_letters()] == ["2"]


def test_json_ordering_applies_to_a_request_queue(nats_system, endpoint):
    endpoint.respond = lambda request: 422 if request.body == b"a" else 200
    nats_system.publish(encode_orders(*({"url": endpoint.url, "body": body} for body in "ab")))

    nats_system.start(endpoint=None, requests={"allow_urls": [endpoint.url]}, ordering="json:body")

    endpoint.wait_for_delivery([b"b"])
