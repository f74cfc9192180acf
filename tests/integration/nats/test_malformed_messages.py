"""Every stored message is delivered, even if its headers or subject are invalid in nats-py or HTTP."""

import re
from urllib.parse import unquote_to_bytes

import pytest

from tests.harness import SystemUnderTest

MALFORMED_HEADERS = {
    b"status word": {"Status": "active"},
    b"status 503": {"Status": "503", "Description": "No Responders"},
    b"status 404": {"Status": "404"},
    b"line feed": {"X-Note": b"one\ntwo"},
    b"control bytes": {"X-Note": b"one\rtwo\x00three\x7f"},
    b"not utf-8": {"X-Note": b"caf\xe9"},
    b"invalid names": {"X(y)": "1", "ce-a b": "2", "ce-é": "3", "ce-(x)": "4", "": "5"},
    b"large": {"X-Unlisted": "x" * 60_000},
    b"server control headers": {"Nats-Msg-Id": "same", "Nats-Expected-Stream": "MALFORMED"},
}
MALFORMED_SUBJECTS = {b"accents": "malformed.café".encode(), b"bad bytes": b"malformed.\xff\xfe"}
ALL_BODIES = sorted([*MALFORMED_HEADERS, *MALFORMED_SUBJECTS, b"ordinary"])


@pytest.fixture
def system(nats, endpoint, shf):
    nats.add_stream("MALFORMED", ["malformed.>"])
    for body, headers in MALFORMED_HEADERS.items():
        nats.publish("malformed.headers", body, headers)
    for body, subject in MALFORMED_SUBJECTS.items():
        nats.publish(subject, body)
    nats.publish("malformed.last", b"ordinary")
    return SystemUnderTest(nats, endpoint, shf, "malformed.>")


def decode_header(request, header):
    return unquote_to_bytes(request.headers[header].encode(errors="surrogateescape"))


def test_malformed_headers_and_subjects_are_delivered(system, endpoint):
    system.drain(headers=["Status", "X-Note"])

    assert sorted(endpoint.bodies) == ALL_BODIES
    requests_by_body = {request.body: request for request in endpoint.requests}
    assert requests_by_body[b"status 503"].headers["status"] == "503"
    assert requests_by_body[b"line feed"].headers["x-note"] == "one%0Atwo"
    assert decode_header(requests_by_body[b"control bytes"], "x-note") == b"one\rtwo\x00three\x7f"
    assert {
        body: decode_header(requests_by_body[body], "stan-subject") for body in MALFORMED_SUBJECTS
    } == MALFORMED_SUBJECTS
    assert not any(
        re.search(rb"[\x00\r\n\x7f]", request.head.replace(b"\r\n", b"")) for request in endpoint.requests
    )


def test_malformed_messages_are_dead_lettered_listed_and_replayed_unchanged(system, endpoint):
    endpoint.respond = 400
    system.drain(headers=["Status", "X-Note"], dead_letter={"on_status": [400]})
    assert len(system.list_dead_letters()) == len(ALL_BODIES)
    system.run_dead_command("list")

    endpoint.respond = 200
    system.run_dead_command("replay", "--all")
    system.drain()

    assert sorted(endpoint.delivered) == ALL_BODIES
    for body in ALL_BODIES:
        original, replayed = endpoint.get_requests(body)
        assert replayed.headers == original.headers


def test_rollup_header_does_not_purge_dead_letters(nats, endpoint, shf):
    system = SystemUnderTest(nats, endpoint, shf, nats.create_subject(allow_rollup_hdrs=True))
    endpoint.respond = 400
    system.start(dead_letter={"on_status": [400]})

    for body, headers in [(b"first", None), (b"second", {"Nats-Rollup": "all"})]:
        system.publish([body], headers)
        system.wait_until_finished()

    assert len(system.list_dead_letters()) == 2
