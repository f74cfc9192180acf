"""Building a request from a queued payload. These tests send nothing."""

import json

import pytest

from shf.config import parse_config
from shf.core.models import Message
from shf.core.redaction import SecretRedactor
from shf.http.errors import InvalidRequestError
from shf.http.headers import USER_AGENT
from shf.request_queue.redaction import redact_request
from shf.request_queue.request_builder import QueuedRequestBuilder
from shf.request_queue.schema import parse_request
from tests.harness import get_free_port

BASE_URL = "http://api.test/v1"
CONFIG_TEXT = f"""forwarder.nats.url = "nats://127.0.0.1:{get_free_port()}"
forwarder.subscriptions = [{{
  subject = calls, requests.allow-urls = ["{BASE_URL}"], headers = ["Authorization: configured"]
}}]"""


@pytest.fixture(scope="module")
def build_request():
    builder = QueuedRequestBuilder(parse_config(CONFIG_TEXT).subscriptions[0])

    def build_from_fields(url=BASE_URL, **fields):
        payload = json.dumps({"url": url} | fields).encode()
        message = Message("calls", payload, [("Content-Type", "of/message")], "1", 1, "key", 1)
        return builder.build_request(parse_request(payload), message)

    return build_from_fields


@pytest.mark.parametrize(
    ("url", "path"),
    [
        (BASE_URL, "/v1"),
        ("HTTP://API.test:80/v1/a#b", "/v1/a"),
        ("http://api.test/x/../v1/a", "/v1/a"),
        (f"{BASE_URL}/group%2Fproject/a..b", "/v1/group%2Fproject/a..b"),
    ],
)
def test_url_within_allow_urls_is_normalized(build_request, url, path):
    assert str(build_request(url).endpoint.url) == f"http://api.test{path}"


@pytest.mark.parametrize(
    "url",
    [
        *(
            BASE_URL + suffix
            for suffix in ("0", "%2Fa", "/../a", "/%2e%2E/a", "\\..\\a", "/..%2Fa", "/..%5ca")
        ),
        *(BASE_URL + suffix for suffix in ("/..;/a", "/%252e%252e/a", "/a%2F..%2F..", "/.\t./a")),
        "http://api.test/V1",
        "https://api.test/v1",
        "http://api.test:81/v1",
        "http://api.test.other.test/v1",
        "http://api.test@other.test/v1",
        "http://other.test\\@api.test/v1",
        "//api.test/v1",
    ],
)
def test_url_outside_allow_urls_is_rejected(build_request, url):
    with pytest.raises(InvalidRequestError):
        build_request(url)


@pytest.mark.parametrize(
    "fields",
    [
        {"method": "connect"},
        {"method": "GET /"},
        {"name": 1},
        {"header": {}},
        {"headers": {"a": "b\r\nc: d"}},
        {"headers": {"a": "\ud800"}},
        {"headers": ["a"]},
        {"form": {"a": {}}},
        {"body": "a", "json": 1},
        {"body": "\ud800"},
        {"json": float("nan")},
    ],
)
def test_malformed_request_is_rejected(build_request, fields):
    with pytest.raises(InvalidRequestError):
        build_request(**fields)


def test_request_cannot_replace_configured_or_reserved_headers(build_request):
    reserved_names = ["Host", "Content-Length", "Transfer-Encoding", "AUTHORIZATION", "Idempotency-Key"]

    request = build_request(
        "http://me:pw@api.test/v1",
        headers=dict.fromkeys([*reserved_names, "X-Custom"], "from-request"),
        json=[],
    )

    endpoint = request.endpoint
    assert (endpoint.method, endpoint.authority, endpoint.url.target) == ("POST", "api.test", "/v1")
    assert sorted([*endpoint.headers, *request.headers]) == [
        ("Accept", "*/*"),
        ("Authorization", "configured"),
        ("Content-Type", "application/json"),
        ("Idempotency-Key", "key"),
        ("Shf-Attempt", "1"),
        ("User-Agent", USER_AGENT),
        ("X-Custom", "from-request"),
    ]


@pytest.mark.parametrize(
    "body",
    [
        {"form": {"api_key": "s3cret"}},
        {"json": [{"a": {"credentials": ["s3cret"]}}]},
        {"body": "a=1&client_secret=s3cret"},
        {"body": '{"token": "s3cret"}'},
    ],
)
def test_secret_fields_are_redacted(build_request, body):
    assert "s3cret" in build_request(**body).secrets
    assert b"s3cret" not in redact_request(json.dumps({"url": BASE_URL} | body).encode())


def test_secret_that_contains_another_is_redacted_entirely():
    redactor = SecretRedactor(["abc123def", "456"])

    assert redactor.redact_with(["123", "uvw456xyz"], b"abc123def uvw456xyz", is_complete=True) == b"*** ***"
