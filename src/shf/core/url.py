"""An HTTP URL, parsed and normalized by the WHATWG rules."""

from base64 import b64encode
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import unquote_to_bytes

import ada_url

_DEFAULT_PORTS = {"http:": 80, "https:": 443}
_MAX_CACHED_ROOT_LENGTH = 300
_ROOT_ATTRIBUTES = "protocol", "username", "password", "host", "hostname", "port"


@dataclass(slots=True, unsafe_hash=True)  # Not frozen, as a request queue creates one for each request.
class Url:
    """Every field is printable ASCII without spaces. There is no fragment."""

    scheme: str
    username: str = field(repr=False)
    password: str = field(repr=False)
    host: str
    """An IPv6 address has no brackets here."""
    port: int
    authority: str
    """The value of the Host header: it omits the scheme's default port."""
    origin: str
    path: str = field(repr=False)
    target: str = field(repr=False)
    """The path and the query."""
    href: str = field(repr=False)

    def __str__(self) -> str:
        return self.href

    def get_basic_authorization(self) -> str | None:
        """Return the userinfo as the value of an Authorization header, or None if there is none."""
        if not self.username and not self.password:
            return None
        return "Basic " + b64encode(unquote_to_bytes(f"{self.username}:{self.password}")).decode()


def parse_url(text: str, base: Url | None = None) -> Url:
    """Raise ValueError, without quoting `text`, unless it is an http:// or https:// URL."""
    href = ada_url.normalize_url(text) if base is None else ada_url.join_url(base.href, text)
    if not href.startswith(("http://", "https://")):
        raise ValueError("the URL's scheme is not http or https")
    # In a normalized URL, each of these delimiters is percent-encoded in the parts before it.
    href = href.partition("#")[0]
    path_index = href.index("/", len("https://"))
    target = href[path_index:]
    parse_root = _parse_root_cached if path_index <= _MAX_CACHED_ROOT_LENGTH else _parse_root
    return Url(*parse_root(href[:path_index]), target.partition("?")[0], target, href)


def _parse_root(root: str) -> tuple[str, str, str, str, int, str, str]:
    """Return the fields of a `Url` up to `origin`. Reading them from the parser takes most of its time."""
    parts = ada_url.parse_url(root, _ROOT_ATTRIBUTES)
    protocol, authority = parts["protocol"], parts["host"]
    return (
        protocol.removesuffix(":"),
        parts["username"],
        parts["password"],
        parts["hostname"].strip("[]"),
        int(parts["port"] or _DEFAULT_PORTS[protocol]),
        authority,
        f"{protocol}//{authority}",
    )


_parse_root_cached = lru_cache(maxsize=256)(_parse_root)
