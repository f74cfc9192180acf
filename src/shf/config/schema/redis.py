"""The `redis` block."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, PlainValidator

from shf.config.schema.admin import Address
from shf.config.schema.base import ConfigModel
from shf.config.schema.tls import TlsConfig
from shf.config.schema.urls import (
    REDACTING_SERIALIZER,
    create_url_validator,
    get_url_secrets,
    split_url,
)
from shf.config.schema.values import Secret, Text, serialize_as, split_list

_DEFAULT_SENTINEL_PORT = 26379
_ADDRESSES_ERROR = (
    'must be a list of hosts and ports, without a scheme or a password, such as ["a:26379", "b:26379"]'
)

RedisUrl = Annotated[
    str, create_url_validator("redis", "rediss", example="redis://localhost:6379/0"), REDACTING_SERIALIZER
]


def _parse_sentinel_address(value: object) -> Address:
    if not isinstance(value, str) or value.isdecimal() or any(character in value for character in "/?#@"):
        raise ValueError(_ADDRESSES_ERROR)
    parts = split_url(f"redis://{value.strip()}", ("redis",), example=f"host:{_DEFAULT_SENTINEL_PORT}")
    return Address(parts.hostname or "", parts.port or _DEFAULT_SENTINEL_PORT)


def _parse_sentinel_addresses(value: object) -> tuple[Address, ...]:
    items = split_list(value) if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        raise ValueError(_ADDRESSES_ERROR)
    return tuple(map(_parse_sentinel_address, items))


class SentinelConfig(ConfigModel):
    # The first two keys are required. A constraint checks for them, because its message has an example.
    master: Text = Field("", description="Required: the name under which the sentinels monitor the primary.")
    addresses: Annotated[
        tuple[Address, ...],
        PlainValidator(_parse_sentinel_addresses),
        serialize_as(lambda addresses: list(map(str, addresses))),
    ] = Field((), description="Required: each sentinel's `host:port`. The default port is 26379.")
    user: Text | None = Field(None, description="The ACL user on the sentinels.")
    password: Secret | None = Field(
        None, description="The password on the sentinels. The one in `url` is not sent to them."
    )


class RedisConfig(ConfigModel):
    url: RedisUrl = Field(
        "redis://localhost:6379",
        repr=False,
        description="`redis://user:password@host:port/database`, or `rediss://` for TLS. The default is a "
        "local server's default address.",
    )
    tls: TlsConfig | None = Field(None, description="Certificates for a `rediss://` URL.")
    sentinel: SentinelConfig | None = Field(
        None,
        description="Finds the primary through Redis Sentinel. The host and port of `url` are then ignored.",
    )
    cluster: bool = Field(False, description="Whether `url` is a node, any node, of a Redis Cluster.")

    def _get_embedded_secrets(self) -> Iterator[str]:
        return get_url_secrets(self.url)
