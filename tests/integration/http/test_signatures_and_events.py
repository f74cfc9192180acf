"""The Standard Webhooks and CloudEvents libraries accept the requests that shf sends."""

import asyncio
import base64

from cloudevents.core.bindings.http import HTTPMessage, from_http_event
from standardwebhooks import Webhook

from shf.config import SubscriptionConfig
from shf.core.models import ErrorKind, Message
from shf.http.handler import HttpHandler
from shf.http.request import create_request_builder

SECRETS = ["whsec_" + base64.b64encode(key_byte * 32).decode() for key_byte in (b"a", b"b")]


def test_every_attempt_is_signed_with_every_secret(nats_system, endpoint):
    endpoint.respond = lambda request: 500 if request.occurrence == 1 else 200
    nats_system.publish([bytes(range(256))], {"Webhook-Id": "from-message"})

    nats_system.drain(signing_secrets=SECRETS, headers=["Webhook-Id"], retry={"schedule": ["1500ms"]})

    first, second = endpoint.requests
    for request in first, second:
        assert request.headers["webhook-id"] == first.idempotency_key
        for secret in SECRETS:
            Webhook(secret).verify(request.body, request.headers, json_parse=False)
    assert int(first.headers["webhook-timestamp"]) < int(second.headers["webhook-timestamp"])


def test_message_is_sent_as_cloudevent_and_keeps_its_attributes(nats_system, endpoint):
    nats_system.publish([b'{"id": 1}'], {"Content-Type": "application/json"})
    nats_system.publish([b"event"], {"ce-id": "7", "Ce-Type": "order.paid", "ce-tenant": "acme"})

    nats_system.drain(cloudevents=True, concurrency=1)

    generated_event, producer_event = (
        from_http_event(HTTPMessage(request.headers, request.body)) for request in endpoint.requests
    )
    assert (generated_event.get_id(), generated_event.get_type()) == (
        endpoint.requests[0].idempotency_key,
        nats_system.subject,
    )
    assert (generated_event.get_source(), generated_event.get_data()) == ("/shf/orders", {"id": 1})
    assert (producer_event.get_id(), producer_event.get_type(), producer_event.get_extension("tenant")) == (
        "7",
        "order.paid",
        "acme",
    )


def test_request_build_error_is_invalid_request_without_secrets():
    build_event_request = create_request_builder(
        SubscriptionConfig(subject="a", endpoint="http://127.0.0.1:1/", cloudevents=True)
    )
    far_future_message = Message("a", b"", (), "1", 2 * 10**21, "key", 1)

    for build_request, cause in (build_event_request, "timestamp"), (lambda _: {}["s3cret"], "KeyError"):
        result = asyncio.run(HttpHandler(build_request, send_request=None).send(far_future_message))
        assert (result.error_kind, cause in result.detail) == (ErrorKind.INVALID_REQUEST, True)
        assert "s3cret" not in result.detail
