"""Builds the HTTP request for a queued request, within the limits of the config."""

from shf.config import FRAMING_HEADERS, RESERVED_HEADERS, SubscriptionConfig
from shf.core.models import Message
from shf.http.headers import HeaderBuilder, canonicalize_header_name
from shf.http.request import Endpoint, Request
from shf.request_queue.allowlist import UrlAllowlist
from shf.request_queue.redaction import get_request_secrets
from shf.request_queue.schema import QueuedRequest

# These headers describe the broker message, not the body of the request.
_MESSAGE_HEADER_PREFIXES = ("content-type", "content-encoding", "stan-", "ce-")


class QueuedRequestBuilder:
    def __init__(self, subscription: SubscriptionConfig) -> None:
        assert subscription.requests is not None
        self._allowlist = UrlAllowlist(subscription.requests.allow_urls)
        self._header_builder = HeaderBuilder(subscription)
        self._reserved_names = (
            subscription.configured_header_names
            | FRAMING_HEADERS
            | RESERVED_HEADERS
            | {"host", "proxy-authorization"}
        )

    def build_request(self, queued_request: QueuedRequest, message: Message) -> Request:
        """Return the request to send. Raises InvalidRequestError if its URL is outside `allow-urls`."""
        url = queued_request.url
        self._allowlist.check_url(url)
        request_headers = [
            header for header in queued_request.headers if header[0] not in self._reserved_names
        ]
        request_names = {name for name, _ in request_headers}
        headers = [
            (name, value)
            for name, value in self._header_builder.build_message_headers(message)
            if name.lower() not in request_names and not name.lower().startswith(_MESSAGE_HEADER_PREFIXES)
        ]
        headers += ((canonicalize_header_name(name), value) for name, value in request_headers)
        static_headers = self._header_builder.build_static_headers(url, {name.lower() for name, _ in headers})
        endpoint = Endpoint(
            queued_request.method, url, self._header_builder.get_authority(url), static_headers
        )
        return Request(endpoint, headers, queued_request.body, message, get_request_secrets(queued_request))
