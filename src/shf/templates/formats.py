"""Encodes each value of a template for the place where it appears, so that it adds no structure."""

import html
import re
from collections.abc import Callable, Sequence
from operator import call
from string import punctuation
from urllib.parse import quote

from shf.core.encoding import encode
from shf.core.json_syntax import is_json_container
from shf.core.units import format_size
from shf.templates.engine import MAX_OUTPUT_BYTES, PLACEHOLDER, Template, Variables
from shf.templates.errors import NOT_UTF8_MESSAGE, RenderError
from shf.templates.syntax import MESSAGE_VARIABLES
from shf.templates.values import encode_json

MAX_LINE_BYTES = 64 * 1024
"""For a URL or a header value. No common server accepts a longer one."""

type Encoder = Callable[[object], bytes]

_JSON_ESCAPE_PATTERN = re.compile(r"\\.", re.DOTALL)
_UNRESERVED_PATTERN = re.compile(rb"[A-Za-z0-9._~-]*")
_URL_PUNCTUATION = "".join(char for char in punctuation if char not in '"<>\\^`{|}')
_DOT_SEGMENTS = frozenset({b"", b".", b".."})
_OBJECT_START_PATTERN = re.compile(r'\s*\{\s*["\0]')


def encode_text(value: object) -> bytes:
    """A null is empty, and any other value that is not a string is JSON."""
    if isinstance(value, str):
        return encode(value)
    return b"" if value is None else encode_json(value)


def _encode_url_component(value: object) -> bytes:
    data = encode_text(value)
    return data if _UNRESERVED_PATTERN.fullmatch(data) else quote(data, safe="").encode()


def _encode_xml(value: object) -> bytes:
    return encode(html.escape(encode_text(value).decode("utf-8", "surrogateescape")))


def _encode_json_string_content(value: object) -> bytes:
    return encode_json(value if isinstance(value, str) else encode_text(value).decode())[1:-1]


class TextTemplate:
    """Inserts values as they are."""

    max_bytes = MAX_OUTPUT_BYTES

    def __init__(self, source: str) -> None:
        self.template = Template(source, MESSAGE_VARIABLES)
        # Most templates have only one skeleton.
        self._skeleton: str | None = None
        self._format = b""
        self._encoders: Sequence[Encoder] = ()

    def render(self, variables: Variables) -> bytes:
        """Raises RenderError."""
        skeleton, values = self.template.render(variables)
        if skeleton != self._skeleton:
            literals = skeleton.split(PLACEHOLDER)
            self._format = b"%b".join(self._encode_literal(text).replace(b"%", b"%%") for text in literals)
            self._skeleton, self._encoders = skeleton, self._select_encoders(literals)
        try:
            output = self._join(tuple(map(call, self._encoders, values, strict=True)))
        except UnicodeEncodeError:
            raise RenderError(NOT_UTF8_MESSAGE) from None
        if len(output) > self.max_bytes:
            raise RenderError(f"the output exceeds {format_size(self.max_bytes)}")
        return output

    def _encode_literal(self, text: str) -> bytes:
        return text.encode()

    def _select_encoders(self, literals: list[str]) -> Sequence[Encoder]:
        return [encode_text] * (len(literals) - 1)

    def _join(self, encoded_values: tuple[bytes, ...]) -> bytes:
        return self._format % encoded_values


class HeaderTemplate(TextTemplate):
    max_bytes = MAX_LINE_BYTES


class XmlTemplate(TextTemplate):
    def _select_encoders(self, literals: list[str]) -> Sequence[Encoder]:
        return [_encode_xml] * (len(literals) - 1)


class FormTemplate(TextTemplate):
    def _select_encoders(self, literals: list[str]) -> Sequence[Encoder]:
        return [_encode_url_component] * (len(literals) - 1)


class JsonTemplate(TextTemplate):
    """A value is part of a string if it is between quotes, and otherwise a JSON value of its own type."""

    def _select_encoders(self, literals: list[str]) -> Sequence[Encoder]:
        encoders: list[Encoder] = []
        is_in_string = False
        for text in literals[:-1]:
            is_in_string ^= _JSON_ESCAPE_PATTERN.sub("", text).count('"') % 2 == 1
            encoders.append(_encode_json_string_content if is_in_string else encode_json)
        return encoders


class UntypedTemplate(JsonTemplate):
    """A body without a media type is JSON if its constant parts are those of an object or an array."""

    def _select_encoders(self, literals: list[str]) -> Sequence[Encoder]:
        is_json = _OBJECT_START_PATTERN.match(PLACEHOLDER.join(literals)) or is_json_container(
            "1".join(literals).encode()
        )
        return super()._select_encoders(literals) if is_json else [encode_text] * (len(literals) - 1)


class TargetTemplate(FormTemplate):
    """The path and the query of a URL."""

    max_bytes = MAX_LINE_BYTES

    def _encode_literal(self, text: str) -> bytes:
        return quote(text, safe=_URL_PUNCTUATION).encode()

    def _join(self, encoded_values: tuple[bytes, ...]) -> bytes:
        if not _DOT_SEGMENTS.isdisjoint(encoded_values):
            marker = PLACEHOLDER.encode()
            marked_target = self._format % tuple(marker + value for value in encoded_values)
            for segment in marked_target.partition(b"?")[0].split(b"/"):
                if marker in segment and segment.replace(marker, b"") in _DOT_SEGMENTS:
                    raise RenderError("a path segment is empty, . or ..")
        return self._format % encoded_values
