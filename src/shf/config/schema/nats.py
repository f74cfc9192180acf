"""The `nats` block."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from shf.config.schema.base import ConfigModel
from shf.config.schema.names import validate_nats_name, validate_nats_subject
from shf.config.schema.tls import TlsConfig
from shf.config.schema.urls import (
    get_url_secrets,
    redact_url,
    split_url,
)
from shf.config.schema.values import ALLOW_NONE, BOOLEANS, Duration, File, Secret, Size, Text, serialize_as
from shf.core.subjects import is_literal

DEFAULT_API_PREFIX = "$JS.API"
_DEFAULT_PORTS = {"nats": 4222, "tls": 4222, "ws": 80, "wss": 443}


def _normalize_nats_url(url: str) -> str:
    example = "nats://localhost:4222"
    parts = split_url(url if "://" in url else f"nats://{url}", tuple(_DEFAULT_PORTS), example)
    if parts.scheme in ("ws", "wss"):
        path = parts.path  # A reverse proxy can route by it.
        if parts.query or parts.fragment or " " in path:
            raise ValueError('must end after a path without spaces, such as "wss://example.com/nats"')
    else:
        path = ""
        if parts.path.strip("/") or parts.query or parts.fragment:
            raise ValueError(f'must end after the port, such as "{example}"')
    port = "" if parts.port else f":{_DEFAULT_PORTS[parts.scheme]}"
    return f"{parts.scheme}://{parts.netloc.rstrip(':')}{port}{path}"


def _parse_nats_urls(value: object) -> tuple[str, ...]:
    items = value.split(",") if isinstance(value, str) else value
    if isinstance(items, list | tuple) and all(isinstance(item, str) for item in items):
        urls = tuple(_normalize_nats_url(item.strip()) for item in items if item.strip())
        if urls:
            return urls
    raise ValueError('must be one URL or several, such as "nats://a:4222,nats://b:4222"')


NatsUrls = Annotated[
    tuple[str, ...],
    BeforeValidator(_parse_nats_urls),
    serialize_as(lambda urls: ",".join(map(redact_url, urls))),
]


def _validate_subject_prefix(prefix: str) -> str:
    prefix = validate_nats_subject(prefix.removesuffix("."))
    if not is_literal(prefix):
        raise ValueError("must contain no wildcard: write only the tokens that precede it")
    return prefix


SubjectPrefix = Annotated[Text, AfterValidator(_validate_subject_prefix)]


class NatsTlsConfig(TlsConfig):
    handshake_first: bool = Field(
        False,
        description="Start with the TLS handshake, as a server with `handshake_first` expects. Off, as a "
        "server by default sends INFO first.",
    )


class CreateStreamConfig(ConfigModel):
    keep_delivered: Duration = Field(
        7 * 86400.0,
        description="How long a stream that shf created retains messages that every consumer has acked. A "
        "week leaves time to notice a mistake and redeliver them.",
    )
    max_bytes: Annotated[Size | None, ALLOW_NONE] = Field(
        None,
        description="The size at which the stream rejects new messages. If unset, only the server's limits "
        "apply.",
    )
    replicas: int = Field(
        1, ge=1, le=5, description="The stream's replica count. 1 works on every server; use 3 on a cluster."
    )


def _parse_create_stream(value: object) -> object:
    is_enabled = BOOLEANS.get(value.strip().lower()) if isinstance(value, str) else value
    if isinstance(is_enabled, bool):
        return CreateStreamConfig() if is_enabled else None
    if isinstance(value, str | list):
        raise ValueError("must be true, false or a block such as { keep-delivered = 7d }")
    return value


class NatsConfig(ConfigModel):
    urls: NatsUrls = Field(
        ("nats://localhost:4222",),
        alias="url",
        repr=False,
        description="One or more comma-separated `nats://`, `tls://`, `ws://` or `wss://` URLs. The default "
        "is a local server's default address.",
    )
    client_id: Text | None = Field(None, description="The connection name in the server's monitoring.")
    user: Text | None = Field(None, description="The user name for authentication with `password`.")
    password: Secret | None = Field(None, description="The password of `user`.")
    token: Secret | None = Field(None, description="An authentication token.")
    credentials_file: File | None = Field(
        None, description="A `.creds` file for authentication: a JWT and its seed."
    )
    nkey_seed_file: File | None = Field(None, description="A file with an nkey seed for authentication.")
    domain: Annotated[Text, AfterValidator(validate_nats_name)] | None = Field(
        None, description="The JetStream domain, if JetStream is reached through a leaf node."
    )
    api_prefix: SubjectPrefix = Field(
        DEFAULT_API_PREFIX,
        description="The subject prefix under which the account imports another account's JetStream API. "
        "The default is the account's own API.",
    )
    inbox_prefix: SubjectPrefix = Field(
        "_INBOX",
        description="The subject prefix of responses and pulled messages, for a user who may not subscribe "
        "to the standard `_INBOX.>`.",
    )
    tls: NatsTlsConfig | None = Field(
        None, description="Requires TLS. An empty block trusts the system's CAs."
    )
    create_stream: Annotated[
        CreateStreamConfig | None,
        BeforeValidator(_parse_create_stream),
        PlainSerializer(lambda config: config.dump_effective() if config else False, when_used="json"),
    ] = Field(
        default_factory=CreateStreamConfig,
        description="`true`, `false` or a block: whether to create a stream for a subject that has none. On "
        "by default, so that a first run needs no setup.",
    )

    @property
    def is_tls_first(self) -> bool:
        return self.tls is not None and self.tls.handshake_first

    def _get_embedded_secrets(self) -> Iterator[str]:
        for url in self.urls:
            yield from get_url_secrets(url)
