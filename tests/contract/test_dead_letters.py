"""A dead letter records why its message failed, and everything needed to replay it unchanged."""

import json

import pytest

from tests.harness import Endpoint, Proxy, Response, generate_payloads, wait_until

DEAD_LETTER_WITHOUT_RETRY = {"dead_letter": {"on_status": [400, 422]}}


def test_dead_letter_records_message_and_failure(system, endpoint):
    payload = bytes(range(256))
    endpoint.respond = Response(500, b"no such customer " + b"." * 5_000_000)
    system.publish([payload], {"X-Tenant": "acme"})

    process = system.drain(retry={"max_attempts": 2})

    (dead_letter,) = system.list_dead_letters()
    assert (dead_letter["subject"], dead_letter["status"], dead_letter["attempts"]) == (
        system.subject,
        500,
        2,
    )
    assert dead_letter["reason"]
    assert len(process.get_logs("dead letter")) == 1

    record = json.loads(system.run_dead_command("show", dead_letter["id"], "--json").stdout)
    assert record["response"] == endpoint.respond.body[:4096].decode()
    assert dict(record["headers"])["X-Tenant"] == "acme"
    assert record["key"] == endpoint.requests[0].idempotency_key
    assert record["died"]
    if system.broker.has_sequence:
        assert str(record["position"]) == endpoint.requests[0].headers["stan-sequence"]
        assert record["published"] <= record["died"]

    assert system.run_dead_command("show", dead_letter["id"], "--payload").stdout_bytes == payload


def test_empty_and_maximum_size_payloads_are_dead_lettered_and_replayed(system, endpoint):
    endpoint.respond = Response(400, b"." * 10_000)
    bodies = system.publish([b"", bytes(range(256)) * (system.broker.max_payload // 256)])
    system.drain(**DEAD_LETTER_WITHOUT_RETRY, concurrency=1)

    stored_payloads = [
        system.run_dead_command("show", dead_letter["id"], "--payload").stdout_bytes
        for dead_letter in system.list_dead_letters()
    ]
    endpoint.respond = 200
    system.run_dead_command("replay", "--all")
    system.drain()

    assert sorted(stored_payloads) == sorted(endpoint.delivered) == bodies


def test_replay_sends_original_request_with_attempt_count_reset(system, endpoint):
    endpoint.respond = 500
    system.publish([b"order"], {"traceparent": "00-abc-def-01", "baggage": "user=7", "X-Tenant": "acme"})
    system.start(headers=["X-Tenant"], retry={"max_attempts": 2})
    system.wait_until_finished()

    endpoint.respond = lambda request: 500 if request.attempt == 1 else 200
    system.run_dead_command("replay", "--all")
    system.wait_until_finished()

    original, _, replayed, retried = endpoint.requests
    assert (replayed.headers, replayed.body) == (original.headers, original.body)
    assert (retried.attempt, retried.status) == (2, 200)
    assert system.list_dead_letters() == []


def test_failed_replay_is_dead_lettered_again(system, endpoint):
    endpoint.respond = 400
    system.publish([b"order"])
    system.start(**DEAD_LETTER_WITHOUT_RETRY)

    for _ in range(2):  # A broker could drop the second replay as a duplicate of the first.
        system.wait_until_finished()
        system.run_dead_command("replay", "--all")
    system.wait_until_finished()

    assert len(endpoint.requests) == 3
    assert len({request.idempotency_key for request in endpoint.requests}) == 1
    assert [
        (dead_letter["subject"], dead_letter["attempts"]) for dead_letter in system.list_dead_letters()
    ] == [(system.subject, 1)]


def test_replay_does_not_reach_other_subscriptions_of_subject(system, endpoint, enter_context):
    if not system.broker.supports_fan_out:
        pytest.skip("subscriptions cannot share a subject on this broker")
    audit_endpoint = enter_context(Endpoint(400))
    endpoint.respond = 400
    bodies = system.publish(generate_payloads(5))
    system.drain(
        system.build_subscription(**DEAD_LETTER_WITHOUT_RETRY),
        system.build_subscription(**DEAD_LETTER_WITHOUT_RETRY, name="audit", endpoint=audit_endpoint.url),
    )

    endpoint.respond = audit_endpoint.respond = 200
    system.run_dead_command("replay", "--all")
    system.drain()

    assert sorted(endpoint.delivered) == sorted(audit_endpoint.bodies) == bodies
    assert len(system.list_dead_letters(name="audit")) == 5


def test_killed_replay_loses_no_messages(system, endpoint, shf, enter_context):
    endpoint.respond = 400
    bodies = system.publish(generate_payloads(3000))
    system.drain(**DEAD_LETTER_WITHOUT_RETRY)

    # The proxy stalls partway through, so that the replay cannot finish before the kill.
    proxy = enter_context(Proxy(system.broker.ports[0], stall_after=400_000))
    system.forwarder = system.broker.build_config([proxy.port])
    system.configure(**DEAD_LETTER_WITHOUT_RETRY)
    replay_process = shf.start("dead", "replay", system.NAME, "--all")
    wait_until(lambda: proxy.is_stalled)
    replay_process.kill()
    assert wait_until(lambda: system.unfinished_count) < len(bodies)

    endpoint.respond = 200
    system.forwarder = system.broker.build_config()
    system.configure(**DEAD_LETTER_WITHOUT_RETRY)
    system.run_dead_command("replay", "--all")
    system.drain()

    assert sorted(set(endpoint.delivered)) == bodies
    assert len({request.idempotency_key for request in endpoint.requests}) == len(bodies)
