"""Encoding and decoding of stored records, including malformed ones."""

import json

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from shf.brokers import record
from shf.core.encoding import decode, encode
from shf.core.models import DeadLetter, FailureHistory, Message
from shf.core.timestamps import format_timestamp

FORMAT_1 = (
    b'{"format": 1, "subject": "caf\\u00e9.\\udcff", "headers": [["A", "1"], ["A", "2"]], "position": "7", '
    b'"published": 1700000000000000001, "key": "k-7", "attempts": 3, "died": 1700000009000000000, '
    b'"reason": "rejected: status 422", "status": 422, "response": "no\\udc80"}\n\x00two\nlines'
)

FORMAT_1_FIELDS = json.loads(FORMAT_1.partition(b"\n")[0])
FAILURES = FailureHistory(2, 1700000000.5, None, is_poison=False, status=503, reason="status 503")
FAILURES_FIELDS = record.encode_failures(FAILURES)

DEEPLY_NESTED = "[" * 500_000 + "]" * 500_000
# As JSON text, because `json.dumps` cannot produce all of them.
INVALID_IN_EVERY_FIELD = ["true", "-1", "1.0", "NaN", "1e999", str(2**63), "9" * 5000, "{}", "[1]"]
INVALID_IN_EVERY_FIELD += ['"\\ud800"', DEEPLY_NESTED]
INVALID_VALUES_BY_FIELD = {
    "format": ["null", '"1"', "0"],
    "subject": ["null", "1"],
    "headers": ["null", '""', '["ab"]', '[["a"]]', '[["a", "b", "c"]]', '[["a", 1]]', '[["\\udfff", "b"]]'],
    "position": ["7", '""', '"7\\r\\nA: b"', '"\\udc80"'],
    "published": ['"1"'],
    "key": ["null", "1", '""'],
    "attempts": ["null", '"1"'],
    "died": ["null", '"1"'],
    "reason": ["null", "1"],
    "status": ['"500"', "99", "1000"],
    "response": ["null", "1"],
}

texts = st.binary().map(decode)
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.text(st.characters(categories=["Cs"]), max_size=2),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(), children, max_size=3),
    max_leaves=5,
)


def build_record(name, json_text):
    """Return a format 1 record whose field `name` has the value `json_text`."""
    return json.dumps(FORMAT_1_FIELDS | {name: "VALUE"}).replace('"VALUE"', json_text).encode() + b"\npayload"


def get_fields(dead_letter):
    message = dead_letter.message
    return [getattr(message, name) for name in Message.__match_args__] + [
        dead_letter.response,
        dead_letter.status,
    ]


def test_format_1_record_decodes_all_fields():
    dead_letter = record.decode(FORMAT_1, "9")
    assert get_fields(dead_letter) == [
        *("café.\udcff", b"\x00two\nlines", [("A", "1"), ("A", "2")], "7", 1700000000000000001, "k-7", 3),
        *(b"no\x80", 422),
    ]
    assert (dead_letter.id, dead_letter.dead_lettered_at, dead_letter.reason) == (
        "9",
        1700000009000000000,
        "rejected: status 422",
    )


@given(texts, st.binary(), st.lists(st.tuples(texts, texts)), st.binary())
def test_dead_letter_round_trips(subject, payload, headers, response):
    dead_letter = DeadLetter(
        Message(subject, payload, headers, None, None, "key", 2), 5, "why", None, response
    )
    assert get_fields(record.decode(record.encode(dead_letter), "1")) == get_fields(dead_letter)


@pytest.mark.parametrize(
    ("raw_record", "expected_error"), [(b'{"format": 2}\n', "upgrade shf"), (b"[]", "not a JSON object")]
)
def test_corrupt_record_error_states_cause(raw_record, expected_error):
    with pytest.raises(record.CorruptRecordError, match=expected_error):
        record.decode(raw_record, "1")


@pytest.mark.parametrize("name", FORMAT_1_FIELDS)
def test_missing_or_invalid_field_makes_record_corrupt(name):
    other_fields = {key: value for key, value in FORMAT_1_FIELDS.items() if key != name}
    raw_records = [json.dumps(other_fields).encode()]
    raw_records += [
        build_record(name, text) for text in INVALID_IN_EVERY_FIELD + INVALID_VALUES_BY_FIELD[name]
    ]

    for raw_record in raw_records:
        with pytest.raises(record.CorruptRecordError):
            record.decode(raw_record, "9")
        dead_letter = record.decode_for_listing(raw_record, "9")
        assert (type(dead_letter), dead_letter.id) == (record.CorruptDeadLetter, "9")


def test_corrupt_record_error_names_field_but_not_its_value():
    with pytest.raises(record.CorruptRecordError) as error:
        record.decode(build_record("response", '["s3cret"]'), "9")
    assert str(error.value) == 'record 9 is malformed: the field "response" is missing or invalid'


@seed(1)
@settings(max_examples=1000, deadline=None)
@given(st.sampled_from([*FORMAT_1_FIELDS, "failures"]), json_values)
@pytest.mark.slow
def test_record_with_arbitrary_field_is_corrupt_or_usable(name, value):
    try:
        dead_letter = record.decode(build_record(name, json.dumps(value)), "9")
    except record.CorruptRecordError:
        return

    message = dead_letter.message
    header_parts = [part for header in message.headers for part in header]
    for text in message.subject, message.idempotency_key, dead_letter.reason, *header_parts:
        encode(text)
    format_timestamp(dead_letter.dead_lettered_at)
    format_timestamp(message.timestamp or 0)
    assert get_fields(record.decode(record.encode(dead_letter), "9")) == get_fields(dead_letter)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("count", None),
        ("first_failed_at", 1e300),
        ("last_sent_at", -1),
        ("status", 10**30),
        ("reason", ["status 503"]),
        ("reason", "\ud800"),
    ],
    ids=ascii,
)
def test_invalid_failure_history_is_ignored(name, value):
    assert record.decode_failures(FAILURES_FIELDS) == FAILURES
    raw_record = build_record("failures", json.dumps(FAILURES_FIELDS | {name: value}))
    assert record.decode(raw_record, "9").message.failures is None


def test_reason_with_lone_surrogate_is_stored_readably():
    dead_letter = DeadLetter(Message("a", b"", [], None, None, "key", 1), 5, "bad name \ud800", None, b"")
    assert record.decode(record.encode(dead_letter), "1").reason == "bad name \\ud800"
