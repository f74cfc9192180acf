"""Checks the URL of a queued request against `allow-urls`."""

import re
from collections import defaultdict
from collections.abc import Iterable
from urllib.parse import unquote

from shf.core.url import Url, parse_url
from shf.http.errors import InvalidRequestError

_MAX_DECODE_COUNT = 4
_PARENT_SEGMENT = re.compile(r"[/\\]\.\.[\s.]*(?:[/\\;?#\x00]|$)")


class UrlAllowlist:
    def __init__(self, prefixes: Iterable[str]) -> None:
        self._path_prefixes: dict[str, tuple[str, ...]] = defaultdict(tuple)
        """By origin."""
        for url in map(parse_url, prefixes):
            self._path_prefixes[url.origin] += (url.path.removesuffix("/") + "/",)

    def check_url(self, url: Url) -> None:
        """Raise InvalidRequestError unless `url` is allowed.

        Pass the same object that is then requested, so that no second parser can interpret it differently.
        """
        origin, path = url.origin, url.path + "/"
        if not path.startswith(self._path_prefixes.get(origin, ())):
            raise InvalidRequestError("the URL is outside allow-urls")
        if _has_path_traversal(url.path):
            raise InvalidRequestError(
                "the URL's path has an obfuscated .. segment, which could lead outside allow-urls"
            )


def _has_path_traversal(path: str) -> bool:
    """Return whether a server could find a parent segment in `path`.

    The URL parser resolves plain dot segments, but servers also resolve ..%2F, ..%5C, ..; and %252E%252E.
    """
    if "%" not in path and ".." not in path:
        return False
    for _ in range(_MAX_DECODE_COUNT):
        if (decoded_path := unquote(path)) == path:
            return bool(_PARENT_SEGMENT.search(path))
        path = decoded_path
    return True
