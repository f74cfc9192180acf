"""The request model, and the default way to build a request from a message."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from shf.config import SubscriptionConfig
from shf.core.json_syntax import is_json_container
from shf.core.models import DeliveryResult, HeaderPairs, Message
from shf.core.url import Url, parse_url
from shf.http.cloudevents import CloudEventHeaderBuilder
from shf.http.headers import HeaderBuilder, has_header


@dataclass(frozen=True, slots=True)
class Endpoint:
    """The part of a request that many messages share. A connection encodes it once."""

    method: str
    url: Url
    authority: str
    """The value of the Host header."""
    headers: HeaderPairs


@dataclass(slots=True)
class Request:
    endpoint: Endpoint
    headers: list[tuple[str, str]]
    """Those of this message, in addition to the endpoint's."""
    body: bytes
    message: Message
    secrets: Sequence[str] = ()
    """Secrets in the request that are not in the config. They are redacted from responses and errors."""
    target: str = ""
    """Replaces the path and the query of the endpoint's URL."""


BuildRequest = Callable[[Message], Request]
SendRequest = Callable[[Request], Awaitable[DeliveryResult]]
"""Reports a failure in the result, and never raises."""


def create_request_builder(subscription: SubscriptionConfig) -> BuildRequest:
    """Return a function that builds a message's request, with its rendering if it has one."""
    url = parse_url(subscription.urls[0])
    header_builder = HeaderBuilder(subscription)
    endpoint = Endpoint(
        subscription.method, url, header_builder.get_authority(url), header_builder.build_static_headers(url)
    )
    build_headers = (
        header_builder.build_batch_headers if subscription.batch else header_builder.build_message_headers
    )
    has_body = subscription.method != "GET"
    content_type = subscription.default_content_type
    if content_type == "auto" and subscription.body is not None and subscription.body.is_json:
        content_type = "application/json"
    needs_content_type = (
        has_body
        and content_type != "none"
        and not subscription.batch
        and "content-type" not in subscription.configured_header_names
    )
    event_builder = CloudEventHeaderBuilder(subscription) if subscription.cloudevents else None

    def build_request(message: Message) -> Request:
        request = Request(endpoint, build_headers(message), message.payload if has_body else b"", message)
        if (rendering := message.rendering) is not None:
            request.target = rendering.target
            request.headers += rendering.headers
            if rendering.body is not None:
                request.body = rendering.body
        if needs_content_type and not (message.headers and has_header(request.headers, "content-type")):
            if content_type != "auto":
                request.headers.append(("Content-Type", content_type))
            elif is_json_container(request.body):
                request.headers.append(("Content-Type", "application/json"))
        if event_builder is not None:
            request.headers += event_builder.build_missing_headers(
                message, [*endpoint.headers, *request.headers]
            )
        return request

    return build_request
