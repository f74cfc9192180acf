"""HTTP/1.1 messages: header formatting, and httptools' parser as shf configures it."""

from http import HTTPStatus

from httptools import HttpParserError, HttpParserInvalidStatusError, HttpParserUpgrade, HttpResponseParser

from shf.core.encoding import decode
from shf.core.models import ErrorKind, HeaderPairs
from shf.http.transport.base import TransportError

PARSE_ERRORS = HttpParserError, HttpParserUpgrade
FINAL_STATUSES = frozenset({HTTPStatus.SWITCHING_PROTOCOLS.value, *range(HTTPStatus.OK, 1000)})


class StopParsing(Exception):  # noqa: N818
    """Raised in a callback, it stops httptools within a buffer. `feed_data` then raises HttpParserError."""


def format_headers(headers: HeaderPairs) -> str:
    """Raise TransportError if a line break in a name or value would add a header."""
    text = "".join([f"{name}: {value}\r\n" for name, value in headers])
    if not text.count("\n") == text.count("\r") == len(headers):
        raise TransportError(ErrorKind.INVALID_REQUEST, "a header contains a line break")
    return text


def create_parser(callbacks: object) -> HttpResponseParser:
    """Return a parser that tolerates what curl does, such as folded headers and bare line feeds."""
    parser = HttpResponseParser(callbacks)
    parser.set_dangerous_leniencies(
        lenient_headers=True,
        lenient_chunked_length=True,
        lenient_optional_cr_before_lf=True,
        lenient_spaces_after_chunk_size=True,
    )
    return parser


class ResponseHead:
    """The final status, or else 0, and the headers of a response that may be truncated or malformed."""

    def __init__(self, data: bytes) -> None:
        self.status = 0
        self._fields: dict[bytes, bytes] = {}
        parser = self._parser = create_parser(self)
        try:
            parser.feed_data(data)
        except HttpParserInvalidStatusError:
            return
        except PARSE_ERRORS:
            pass
        finally:
            del self._parser  # The reference cycle would keep both until the next collection.
        if (status := parser.get_status_code()) in FINAL_STATUSES:
            self.status = status

    def get_header(self, name: str) -> str | None:
        value = self._fields.get(name.encode())
        return None if value is None else decode(value).strip()

    def get_headers(self) -> dict[str, str]:
        return {decode(name): decode(value).strip() for name, value in self._fields.items()}

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.setdefault(name.lower(), value)

    def on_headers_complete(self) -> None:
        if self._parser.get_status_code() in FINAL_STATUSES:
            raise StopParsing
        self._fields.clear()


class Http1Response:
    """Headers are parsed from `head` on demand, since a healthy status needs none of them."""

    __slots__ = "_head", "_parsed_head", "body", "is_body_valid", "status"

    def __init__(self, status: int, head: bytes, body: bytes, is_body_valid: bool) -> None:
        self.status = status
        self.body = body
        self.is_body_valid = is_body_valid
        self._head = head
        self._parsed_head: ResponseHead | None = None

    def get_header(self, name: str) -> str | None:
        return self._parse_head().get_header(name)

    def get_headers(self) -> dict[str, str]:
        return self._parse_head().get_headers()

    def _parse_head(self) -> ResponseHead:
        self._parsed_head = self._parsed_head or ResponseHead(self._head)
        return self._parsed_head
