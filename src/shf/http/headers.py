"""Builds and encodes the headers of a delivery."""

import re
from collections.abc import Sequence, Set

from shf import __version__
from shf.config import FRAMING_HEADERS, HEADER_NAME_PATTERN, RESERVED_HEADERS, SubscriptionConfig
from shf.core.encoding import encode
from shf.core.models import HeaderPairs, Message
from shf.core.url import Url

USER_AGENT = f"shf/{__version__}"
DEFAULT_PASSTHROUGH_HEADERS = "Content-Type", "Content-Encoding", "Traceparent", "Tracestate", "Baggage"

_DEFAULT_HEADERS = ("User-Agent", USER_AGENT), ("Accept", "*/*")
# The prefixes are those of the HTTP and NATS bindings, and of the AMQP binding.
_CLOUDEVENTS_HEADER_NAME = re.compile(r"(?:ce-|cloudevents[_:])([a-z0-9!#$%&'*+.^_`|~-]+)")
_CONTENT_HEADERS = frozenset({"content-type", "content-encoding"})
_UNPASSABLE_HEADERS = FRAMING_HEADERS | RESERVED_HEADERS | {"host"}
_SAFE_KEY = re.compile(r"[A-Za-z0-9_-]*")
_UNSAFE_KEY_BYTE = re.compile(rb"[^A-Za-z0-9_-]")
_FORBIDDEN_VALUE_CHARACTER = re.compile("[\x00-\x08\x0a-\x1f\x7f\udc80-\udcff]")


def encode_header_value(text: str) -> str:
    """Percent-encode the bytes of `text` that HTTP forbids in a header value, or that are not UTF-8."""
    text = text.strip(" \t")  # Not part of the value, and forbidden in HTTP/2.
    if text.isprintable():
        return text
    return _FORBIDDEN_VALUE_CHARACTER.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", text)


def percent_encode_key(key: str) -> str:
    """Percent-encode all of `key` except letters, digits, - and _, so that it contains no separator."""
    if _SAFE_KEY.fullmatch(key):
        return key
    return _UNSAFE_KEY_BYTE.sub(lambda match: b"%%%02X" % match[0][0], encode(key)).decode()


def join_encoded_keys(keys: Sequence[str]) -> str:
    return ",".join(keys if _SAFE_KEY.fullmatch("".join(keys)) else map(percent_encode_key, keys))


def has_header(headers: HeaderPairs, lowercase_name: str) -> bool:
    return lowercase_name in [name.lower() for name, _ in headers]


def canonicalize_header_name(name: str) -> str:
    """Return `name` in the usual HTTP/1.1 spelling, such as Content-Type, as Go's client sends it."""
    return "-".join(map(str.capitalize, name.split("-")))


class HeaderBuilder:
    """Header names from the config keep their spelling, for receivers that compare them case-sensitively."""

    def __init__(self, subscription: SubscriptionConfig) -> None:
        config = subscription.headers
        self._host = next((value for name, value in config.static if name.lower() == "host"), None)
        self._static_headers = [header for header in config.static if header[0].lower() != "host"]
        self._has_oauth2 = subscription.oauth2 is not None
        self._configured_names = subscription.configured_header_names
        self._replacing_names = {name.lower() for name, _ in (*self._static_headers, *config.templates)}
        # The message's content headers describe its payload.
        is_payload_sent = subscription.body is None and subscription.method != "GET"
        self._excluded_names = self._configured_names | _UNPASSABLE_HEADERS
        self._excluded_names |= frozenset() if is_payload_sent else _CONTENT_HEADERS
        self._passthrough_spellings = {
            name.lower(): name
            for name in (*DEFAULT_PASSTHROUGH_HEADERS, *config.passthrough)
            if not name.endswith("*") and name.lower() not in self._excluded_names
        }
        self._passthrough_prefixes = tuple(
            name[:-1].lower() for name in config.passthrough if name.endswith("*")
        )
        # A default gives way to the message's header, so it cannot be in the part that is encoded once.
        self._overridable_defaults = [
            header
            for header in _DEFAULT_HEADERS
            if header[0].lower() in self._passthrough_spellings or self._is_in_family(header[0].lower())
        ]
        self._static_defaults = [
            header for header in _DEFAULT_HEADERS if header not in self._overridable_defaults
        ]

    def get_authority(self, url: Url) -> str:
        return self._host or url.authority

    def build_static_headers(self, url: Url, request_names: Set[str] = frozenset()) -> HeaderPairs:
        """Return the configured headers, and the defaults that neither they nor `request_names` replace."""
        defaults = self._static_defaults
        if not self._has_oauth2 and (authorization := url.get_basic_authorization()):
            defaults = [*defaults, ("Authorization", authorization)]
        names = self._replacing_names | request_names
        return [header for header in defaults if header[0].lower() not in names] + self._static_headers

    def build_batch_headers(self, batch: Message) -> list[tuple[str, str]]:
        return [
            ("Idempotency-Key", encode_header_value(batch.idempotency_key)),
            ("Shf-Attempt", str(batch.attempt)),
            *(header for header in batch.headers if header[0].lower() not in self._configured_names),
            *self._overridable_defaults,
        ]

    def build_message_headers(self, message: Message) -> list[tuple[str, str]]:
        headers = [
            ("Stan-Subject", encode_header_value(message.subject)),
            ("Idempotency-Key", encode_header_value(message.idempotency_key)),
            ("Shf-Attempt", str(message.attempt)),
        ]
        if (sequence := message.sequence) is not None:
            # stan-http-forwarder documents the first name and sends the second.
            headers += ("Stan-Sequence", sequence), ("Stan-Seq", sequence)
        if message.timestamp is not None:
            headers.append(("Stan-Timestamp", str(message.timestamp)))
        if message.headers:
            self._add_passthrough_headers(headers, message.headers)
        if self._overridable_defaults:
            names = {name.lower() for name, _ in headers}
            headers += (header for header in self._overridable_defaults if header[0].lower() not in names)
        return headers

    def _add_passthrough_headers(self, headers: list[tuple[str, str]], message_headers: HeaderPairs) -> None:
        for original_name, value in message_headers:
            name = original_name.lower()
            if spelling := self._passthrough_spellings.get(name):
                headers.append((spelling, encode_header_value(value)))
            elif match := _CLOUDEVENTS_HEADER_NAME.fullmatch(name):
                name = "content-type" if match[1] == "datacontenttype" else f"ce-{match[1]}"
                is_duplicate = name == "content-type" and has_header(message_headers, name)
                if name not in self._excluded_names and not is_duplicate:
                    headers.append((canonicalize_header_name(name), encode_header_value(value)))
            elif self._is_in_family(name) and HEADER_NAME_PATTERN.fullmatch(original_name):
                headers.append((original_name, encode_header_value(value)))

    def _is_in_family(self, name: str) -> bool:
        return name.startswith(self._passthrough_prefixes) and name not in self._excluded_names
