"""Building requests from templates: a message's data stays data."""

import json
from urllib.parse import parse_qsl, unquote_to_bytes, urlsplit
from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shf.config import parse_config
from shf.core.encoding import decode, encode
from shf.core.models import DeliveryResult, Message
from shf.daemon.handler_factory import create_renderer
from shf.http.request import create_request_builder
from shf.http.transport.http1_codec import format_headers
from shf.templates import engine
from shf.templates.values import LargeIntegers
from tests.harness.runner import format_hocon

FRAGMENTS = [
    "{{ 7*7 }}",
    "{% if",
    "/",
    "..",
    "?",
    "&a=",
    "#",
    "%2e",
    '"',
    "\\",
    "\r\nX: y",
    "\0",
    "%b",
    "\U0010ff01",
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=5), max_size=4).map("".join)
byte_texts = st.lists(texts.map(str.encode) | st.binary(max_size=3), max_size=3).map(b"".join).map(decode)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(texts, children, max_size=3),
    max_leaves=6,
)
quick = settings(derandomize=True, max_examples=300, deadline=None, database=None)


def create_builder(**keys):
    """Return a function that returns a message's request, or the result that replaces it."""
    keys = {"subject": "orders", "endpoint": "http://localhost:1/"} | keys
    forwarder = {"nats": {"url": "nats://localhost:1"}, "subscriptions": [keys]}
    (subscription,) = parse_config(f"forwarder {format_hocon(forwarder)}").subscriptions
    render, build_request = create_renderer(subscription), create_request_builder(subscription)

    def build(payload=b"", subject="orders", headers=()):
        payload = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        message = Message(subject, payload, headers, "7", 10**18, "key", 1)
        return (render and render(message)) or build_request(message)

    return build


build_url_request = create_builder(
    endpoint="http://localhost:1/a/{{ subject }}/b?h={{ headers.name }}&t={{ text }}",
    headers={"X-Value": "<{{ headers.name }}>"},
)
build_block_request = create_builder(body={"value": "{{ json.value }}", "text": 'a "{{ json.text }}" \\ b'})
build_json_text_request = create_builder(  # A subscript takes MiniJinja's path, and the block the direct one.
    body='{"value": {{ json["value"] }}, "text": "a \\"{{ json.text }}\\" \\\\ b"}'
)


@quick
@given(byte_texts, byte_texts, byte_texts)
@example("..", "", "")
def test_values_add_nothing_to_the_url_or_the_headers(subject, header, text):
    request = build_url_request(encode(text), subject, [("NAME", header)])

    if subject in ("", ".", ".."):
        assert "path segment" in request.detail
        return
    url = urlsplit(request.target)
    assert list(map(unquote_to_bytes, url.path.split("/"))) == [b"", b"a", encode(subject), b"b"]
    pairs = parse_qsl(url.query, keep_blank_values=True, errors="surrogateescape")
    assert [(name, encode(value)) for name, value in pairs] == [("h", encode(header)), ("t", encode(text))]
    assert format_headers(request.headers).encode().count(b"\n") == len(request.headers)
    value = dict(request.headers)["X-Value"]
    assert value == f"<{header}>" or (not header.isprintable() and "%" in value)


@quick
@given(json_values, texts)
@example(2**256 - 1, "")
@pytest.mark.parametrize("build", [build_block_request, build_json_text_request], ids=["block", "text"])
def test_values_keep_their_type_and_add_no_json_key(build, value, text):
    body = json.loads(build({"value": value, "text": text}).body)

    assert body == {"value": value, "text": f'a "{text}" \\ b'}
    assert isinstance(body["value"], bool) == isinstance(value, bool)


def test_text_body_is_escaped_for_its_media_type():
    def build_body(content_type, source):
        return create_builder(default_content_type=content_type, body=source)(b"<a&b=c>").body

    assert build_body("application/x-www-form-urlencoded", "x={{ text }}") == b"x=%3Ca%26b%3Dc%3E"
    assert ElementTree.fromstring(build_body("text/xml", "<x>{{ text }}</x>")).text == "<a&b=c>"
    assert build_body("text/plain", "[{{ text }}]") == b"[<a&b=c>]"


@pytest.mark.parametrize(
    ("source", "payload", "expected_body"),
    [
        ("{{ sequence + 1 }} {{ subject_tokens[0] }} {{ key }}", b"", b"8 orders key"),
        (
            "{{ 1 <= json.a1 < 3 }} {{ json.s | float > 100 }} {{ json.s < 'a > 1' }}"
            " {{ not json.s | length>=3 }}",
            {"a1": 2.5, "s": "50"},
            b"true false true true",
        ),
        ("a > 1 {% raw %}{{ a > 1 }}{% endraw %} {{ '1 < a' }}", b"", b"a > 1 {{ a > 1 }} 1 < a"),
        ("{{ timestamp | rfc3339 }}", b"", b"2001-09-09T01:46:40.000000Z"),
        ("{{ json.a }},{{ json.b }},{{ json.c }}", {"a": None, "b": True, "c": [1]}, b",true,[1]"),
        ("{{ json.items is defined }} {{ json.a.values | default(0) }}", {"a": {}}, b"false 0"),
        ("{% for item in json.items %}{{ item.keys | default(1) }}{% endfor %}", {"items": [{}]}, b"1"),
        ("{% for name, value in json.items() %}{{ name }}{{ value }}{% endfor %}", {"a": 1}, b"a1"),
        ('{"a": {{ json.a | tojson }}}', {"a": "x"}, b'{"a": "x"}'),
        ("{% if subject == 'other' %}{{ json.a }}{% endif %}{# #}", b"not JSON", b"{# #}"),
        ("{{ text }}", b"\xff\x00", b"\xff\x00"),
        (
            "{{ json.items }} {{ json.a is mapping }} {{ json.a == {'b': 1} }}",
            {"items": 0, "a": {"b": 1}},
            b"0 true true",
        ),
        ("{{ json.keys | default(0) }}{{ json.get('a') }}{{ json | items | length }}", {"a": 5}, b"051"),
        ('{% set a = json.a %}{"a": "{{ a }}"}', {"a": '","b":"'}, rb'{"a": "\",\"b\":\""}'),
        ('{% if json %}["{{ json.a }}"]{% endif %}', {"a": '","'}, rb'["\",\""]'),
        ("[{{ subject }}] [{{ json.a }}]", {"a": "x"}, b"[orders] [x]"),
        ("{{ text[:2] }}", b"abc", b"ab"),
        ("{{ json[:1] }}", [10**44 + 1, 0], b"[%d]" % (10**44 + 1)),
    ],
)
def test_text_body(source, payload, expected_body):
    assert create_builder(body=source)(payload).body == expected_body


@pytest.mark.parametrize(
    ("keys", "payload", "expected_text"),
    [
        ({"filter": "json.a > 1"}, {}, "filter: undefined value in json.a > 1"),
        ({"filter": "json.a > 100"}, {"a": "50"}, "invalid operation on string and number in json.a > 100"),
        ({"filter": "-1.5<=json.a"}, {"a": None}, "on number and none in -1.5<=json.a"),
        ({"body": "{{ 1 < 2 }}{{ 1<2 }}{{ json.a<-1 }}{{ 3 }}"}, {"a": []}, "number in {{ json.a<-1 }}"),
        ({"body": "{{ json.items }}"}, {}, "body: undefined value in {{ json.items }}"),
        ({"body": "{{ json.a.b }}"}, {"a": "text"}, "body: undefined value in {{ json.a.b }}"),
        ({"filter": "json.a > 1"}, b"[" * 200_000, "not JSON"),
        ({"body": {"a": "{{ text }}"}}, b"\xff", "not UTF-8"),
        ({"body": "{{ 2 ** json.n }}"}, {"n": 987654}, "invalid operation in {{ 2 ** json.n }}"),
        ({"body": "{% for a in json %}{% for b in json %}{% endfor %}{% endfor %}"}, [0] * 5000, "steps"),
        (
            {"body": "{% for a in json.a %}{{ json.b }}{% endfor %}"},
            {"a": [0] * 99, "b": "x" * 2**19},
            "exceeds",
        ),
        (
            {"body": "{% for a in json.a %}{{ json }}{% endfor %}"},
            {"a": [0] * 999, "b": "x" * 2**19},
            "exceeds",
        ),
        (
            {"body": "{% for a in json.a %}{{ [json.b] }}{% endfor %}"},
            {"a": [0] * 20_000, "b": "x" * 2**18},
            "exceeds",
        ),
        ({"endpoint": "http://localhost:1/{{ text }}"}, b"x" * 70_000, "endpoint: the output exceeds"),
        ({"headers": {"A": "{{ 'hunter2hunter2' ~ json.a }}"}}, {}, '{{ "***" ~ json.a }}'),
    ],
    ids=lambda value: str(value)[:40],
)
def test_failure_names_its_cause_and_quotes_no_data(keys, payload, expected_text):
    result = create_builder(**keys)(payload)

    assert isinstance(result, DeliveryResult)
    assert expected_text in result.detail
    assert "987654" not in result.detail


@pytest.mark.parametrize(
    ("keys", "payload", "headers", "expected_type"),
    [
        ({}, b' {"a": 1}', (), "application/json"),
        ({}, b"[INFO] started [ok]", (), None),
        ({}, b"{}\n{}", (), None),
        ({}, b"42", (), None),
        ({}, b'[{"a": "%b"}]\n' % (b"x" * 9000), (), "application/json"),
        ({}, b'{"a": 1}\n' * 1000, (), None),
        ({}, b"{}", [("content-type", "text/plain")], "text/plain"),
        ({}, b"{}", [("ce-datacontenttype", "text/plain")], "text/plain"),
        ({"default_content_type": "none"}, b"{}", (), None),
        ({"default_content_type": "text/csv"}, b"a,b", (), "text/csv"),
        ({"body": {"a": 1}}, b"", [("Content-Type", "text/plain")], "application/json"),
        ({"method": "GET"}, b"{}", [("Content-Type", "text/plain")], None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_content_type(keys, payload, headers, expected_type):
    request = create_builder(**keys)(payload, headers=headers)

    types = [
        value for name, value in request.headers if name.lower().endswith(("content-type", "contenttype"))
    ]
    assert types == ([expected_type] if expected_type else [])


def test_family_passes_no_reserved_configured_or_invalid_header():
    names = ["X-A", "cloudEvents_type", "Host", "Content-Length", "Shf-Attempt", "X-Set", "X y"]
    request = create_builder(headers=["*", "X-Set: 1"])(headers=[(name, "value") for name in names])

    assert [name for name, value in request.headers if value == "value"] == ["X-A", "Ce-Type"]


@pytest.mark.parametrize("expression", ["'X-OK' in headers", "headers.get('X-OK')", "headers | items | list"])
def test_headers_are_a_mapping_with_names_in_any_case(expression):
    build = create_builder(filter=expression)

    assert not isinstance(build(headers=[("x-Ok", "1")]), DeliveryResult)
    assert isinstance(build(), DeliveryResult)


def test_document_is_searched_once_for_all_large_numbers(monkeypatch):
    searches = []
    monkeypatch.setattr(
        engine, "LargeIntegers", lambda document: searches.append(1) or LargeIntegers(document)
    )

    request = create_builder(body="[{% for x in json %}{{ x }},{% endfor %}0]")([1e39] * 1000)

    assert (json.loads(request.body), searches) == ([1e39] * 1000 + [0], [1])
