"""The `rabbitmq` block."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from shf.config.schema.base import ConfigModel
from shf.config.schema.tls import TlsConfig
from shf.config.schema.urls import get_url_secrets, redact_url, split_url
from shf.config.schema.values import serialize_as

# A password can contain a comma, so only one that precedes a scheme separates URLs.
_URL_SEPARATOR_PATTERN = re.compile(r",\s*(?=\w+://)")


def _normalize_amqp_url(url: str) -> str:
    scheme = split_url(url, ("amqp", "amqps"), "amqp://localhost:5672/vhost").scheme
    return scheme + url[len(scheme) :]


def _parse_amqp_urls(value: object) -> tuple[str, ...]:
    items: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if not items or not all(isinstance(item, str) for item in items):
        raise ValueError('must be one URL or a list, such as ["amqp://a:5672", "amqp://b:5672"]')
    return tuple(
        _normalize_amqp_url(url.strip()) for item in items for url in _URL_SEPARATOR_PATTERN.split(item)
    )


AmqpUrls = Annotated[
    tuple[str, ...],
    BeforeValidator(_parse_amqp_urls),
    serialize_as(lambda urls: ",".join(map(redact_url, urls))),
]


class RabbitMQConfig(ConfigModel):
    urls: AmqpUrls = Field(
        ("amqp://localhost:5672",),
        alias="url",
        repr=False,
        description="`amqp://user:password@host:port/vhost`, or `amqps://` for TLS. For a cluster, a list or "
        "a comma-separated string of its nodes' URLs. The default is a local server's default address.",
    )
    tls: TlsConfig | None = Field(None, description="Certificates for an `amqps://` URL.")

    def _get_embedded_secrets(self) -> Iterator[str]:
        for url in self.urls:
            yield from get_url_secrets(url)
