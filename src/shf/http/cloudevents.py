"""Builds the `ce-*` headers of a CloudEvent in binary mode."""

from string import punctuation
from urllib.parse import quote

from shf.config import SubscriptionConfig
from shf.core.encoding import encode
from shf.core.models import HeaderPairs, Message
from shf.core.timestamps import format_timestamp
from shf.http.errors import InvalidRequestError

_SAFE_CHARACTERS = punctuation.replace('"', "").replace("%", "")


class CloudEventHeaderBuilder:
    def __init__(self, subscription: SubscriptionConfig) -> None:
        self._source = _encode_attribute(f"/shf/{quote(subscription.name, safe='')}")

    def build_missing_headers(self, message: Message, headers: HeaderPairs) -> HeaderPairs:
        """Return the attribute headers for `message` that `headers` does not contain yet."""
        existing_headers = {name.lower(): value for name, value in headers}
        if existing_headers.get("content-type", "").lower().startswith("application/cloudevents"):
            return ()  # Structured mode: the body is a complete event.
        subject = _encode_attribute(message.subject)
        attributes = {
            "ce-specversion": "1.0",
            "ce-id": _encode_attribute(message.idempotency_key),
            "ce-source": self._source,
            "ce-type": subject,
        }
        # If the producer created the event, do not add optional attributes that it omitted.
        if "ce-specversion" not in existing_headers:
            attributes["ce-subject"] = subject
            if message.timestamp is not None:
                attributes["ce-time"] = _format_event_time(message.timestamp)
        return [(name.title(), value) for name, value in attributes.items() if name not in existing_headers]


def _encode_attribute(value: str) -> str:
    return quote(encode(value), safe=_SAFE_CHARACTERS)


def _format_event_time(timestamp_ns: int) -> str:
    try:
        return format_timestamp(timestamp_ns, "microseconds")
    except ValueError, OverflowError, OSError:
        raise InvalidRequestError(f"timestamp {timestamp_ns} ns is out of range for ce-time") from None
