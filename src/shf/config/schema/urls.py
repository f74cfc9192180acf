"""Validation and redaction of URLs."""

import re
from base64 import b64encode
from collections.abc import Iterator
from typing import Annotated
from urllib.parse import SplitResult, quote, unquote, unquote_plus, unquote_to_bytes, urlsplit

from pydantic import AfterValidator

from shf.config.schema.values import serialize_as, validate_printable
from shf.core.redaction import REDACTED
from shf.core.url import parse_url
from shf.templates.syntax import TAG_PATTERN, find_expression_secrets, list_literals, redact_tags

_HOST_PATTERN = re.compile(r"[\w.-]+|[0-9a-f:.]+(%\w+)?")
_PERCENT_ENCODING_HINT = "; in a user or password, percent-encode each of / ? # @ , [ ]"

MIN_SECRET_SEGMENT_LENGTH = 16
_WORD_SEGMENT_PATTERN = re.compile(r"[a-z_-]*")
# Only HTTP paths carry tokens. A broker URL's path is a vhost or a database number, which errors must name.
_HTTP_PATH_PATTERN = re.compile(r"^(https?://[^/?#]*)([^?#]*)", re.IGNORECASE)
# A quick test, which most of a request queue's URLs fail: userinfo, a query, a tag or a long path segment.
_POSSIBLE_SECRET_PATTERN = re.compile(rf"[@?{{]|^\w+://.*/[^/]{{{MIN_SECRET_SEGMENT_LENGTH}}}", re.DOTALL)
# The punctuation that the HTTP client does not percent-encode in a path.
_PATH_PUNCTUATION = "%!$&'()*+,:;=@[]|"


def redact_url(url: str) -> str:
    """Return `url` with its userinfo, secret path segments and query redacted."""
    if not _POSSIBLE_SECRET_PATTERN.search(url):
        return url
    url = re.sub(r"^(\w+://)?[^/?#]*@", rf"\1{REDACTED}@", redact_tags(url))
    url = _HTTP_PATH_PATTERN.sub(lambda match: match[1] + _redact_path(match[2]), url)
    return re.sub(r"\?.+", f"?{REDACTED}", url, flags=re.DOTALL)


def get_url_secrets(url: str) -> Iterator[str]:
    """Yield the parts that `redact_url` removes, in each encoding that a server or a library may echo."""
    if not _POSSIBLE_SECRET_PATTERN.search(url):
        return
    parts = urlsplit(url)
    if userinfo := parts.netloc.rpartition("@")[0]:
        user, _, password = userinfo.partition(":")
        for secret in (userinfo, password or user):
            yield from (secret, unquote(secret))
        yield b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
    yield from find_expression_secrets(" ".join(TAG_PATTERN.findall(url)))
    query_pairs = "&".join(list_literals(parts.query)).split("&")
    for secret in (parts.query, *(pair.split("=", 1)[-1] for pair in query_pairs)):
        yield from (secret, unquote(secret), unquote_plus(secret))
    if match := _HTTP_PATH_PATTERN.match(url):
        for segment in filter(_is_secret_segment, match[2].split("/")):
            yield from (segment, unquote(segment), quote(segment, safe=_PATH_PUNCTUATION))
            # A server may echo only the token of a segment such as "bot123:TOKEN" or "TOKEN.json".
            yield from filter(_is_secret_segment, re.findall(r"[\w-]+", unquote(segment)))


def _is_secret_segment(segment: str) -> bool:
    segment = "".join(list_literals(segment))
    return len(segment) >= MIN_SECRET_SEGMENT_LENGTH and not _WORD_SEGMENT_PATTERN.fullmatch(segment)


def _redact_path(path: str) -> str:
    return "/".join(REDACTED if _is_secret_segment(segment) else segment for segment in path.split("/"))


def split_url(url: str, schemes: tuple[str, ...], example: str) -> SplitResult:
    validate_printable(url)
    if not url.lower().startswith(tuple(f"{scheme}://" for scheme in schemes)):
        prefixes = " or ".join(f"{scheme}://" for scheme in schemes)
        raise ValueError(f'must start with {prefixes}, in double quotes, such as "{example}"')
    try:
        parts = urlsplit(url)
        if (
            parts.port != 0
            and _HOST_PATTERN.fullmatch(parts.hostname or "")
            and not _has_truncated_userinfo(parts)
        ):
            return parts
    except ValueError:
        pass  # The message of this error can contain a password.
    hint = _PERCENT_ENCODING_HINT if "@" in url else ""
    raise ValueError(f'needs a host, and a port from 1 to 65535 if it has one, such as "{example}"{hint}')


def _has_truncated_userinfo(parts: SplitResult) -> bool:
    """Return whether an unencoded / ? or # in the password ended the authority early.

    The user name is then parsed as the host, and `redact_url` would not redact the password.
    """
    if parts.scheme.startswith("http"):  # An @ is valid in an HTTP path or query.
        return parts.netloc.endswith(":") or "@" in parts.fragment
    return "@" in parts.path + parts.query + parts.fragment


def _normalize_url(url: str, schemes: tuple[str, ...], example: str) -> str:
    url = url.strip()
    scheme = split_url(url, schemes, example).scheme
    return scheme + url[len(scheme) :]


def create_url_validator(*schemes: str, example: str) -> AfterValidator:
    return AfterValidator(lambda url: _normalize_url(url, schemes, example))


def validate_http_url(url: str) -> str:
    url = _normalize_url(url, ("http", "https"), "http://localhost:8080/hook")
    try:
        parse_url(url)
    except ValueError:
        raise ValueError("has a host that is neither a valid name nor a valid IP address") from None
    return url


REDACTING_SERIALIZER = serialize_as(redact_url)

HttpUrl = Annotated[str, AfterValidator(validate_http_url), REDACTING_SERIALIZER]
