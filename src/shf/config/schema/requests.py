"""The `requests` block, which makes a subscription a queue of HTTP requests."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import AfterValidator, Field

from shf.config.schema.base import ConfigModel
from shf.config.schema.urls import HttpUrl, get_url_secrets
from shf.config.schema.values import ALLOW_NONE, Duration, parse_text_with, require_min_duration
from shf.core.url import parse_url


def _normalize_url_prefix(text: str) -> str:
    """Validate and normalize `text` with the URL parser of the HTTP client that sends the requests."""
    url = parse_url(text)  # HttpUrl has rejected whatever it cannot parse.
    if url.username or url.password or "?" in text or "#" in text:
        raise ValueError("each entry is a scheme, host, port and path: remove the user, query or fragment")
    if "*" in url.path:
        raise ValueError("each entry is a path prefix, and takes no wildcard: remove the *")
    return str(url)


UrlPrefix = Annotated[HttpUrl, AfterValidator(_normalize_url_prefix)]


class RequestQueueConfig(ConfigModel):
    # Required, but it may come from `defaults`, so a constraint checks for it.
    allow_urls: Annotated[tuple[UrlPrefix, ...], parse_text_with(str.split)] = Field(
        (),
        repr=False,
        description="Required: the allowlist of URL prefixes. A request's URL must be at or below one of "
        "them.",
    )
    keep_responses: Annotated[Annotated[Duration, require_min_duration(1)] | None, ALLOW_NONE] = Field(
        86400.0,
        description="How long the last response is stored under its request's name, or `none`. A day is "
        "enough for a nightly job to read it.",
    )

    @property
    def origins(self) -> frozenset[str]:
        return frozenset(parse_url(url).origin for url in self.allow_urls)

    def _get_embedded_secrets(self) -> Iterator[str]:
        for url in self.allow_urls:
            yield from get_url_secrets(url)
