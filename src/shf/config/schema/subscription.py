"""A subscription: one source of messages, and the endpoint that receives them."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from shf.config.applicability import find_inapplicable_keys, pop_dotted_key
from shf.config.schema.base import ConfigModel
from shf.config.schema.batch import BatchConfig
from shf.config.schema.dead_letter import DeadLetterConfig
from shf.config.schema.headers import HeadersConfig, HeadersField
from shf.config.schema.history import HistoryConfig
from shf.config.schema.names import validate_name_length, validate_nats_name
from shf.config.schema.oauth2 import OAuth2Config
from shf.config.schema.ordering import OrderingConfig, OrderingField
from shf.config.schema.outage import OptionalOutageConfig, OutageConfig
from shf.config.schema.requests import RequestQueueConfig
from shf.config.schema.retry import RetryConfig
from shf.config.schema.signing import SIGNATURE_HEADERS, SIGNING_SECRET_PREFIX, SigningSecrets
from shf.config.schema.start import StartField
from shf.config.schema.templates import Body, EndpointTemplate, Filter, ResponseCondition
from shf.config.schema.tls import TlsConfig
from shf.config.schema.urls import get_url_secrets
from shf.config.schema.values import (
    ALLOW_NONE,
    CASE_INSENSITIVE,
    Count,
    Duration,
    PositiveDuration,
    RateLimit,
    Size,
    Statuses,
    Text,
    parse_text_with,
    require_min_duration,
    serialize_as,
)
from shf.core.units import Rate
from shf.templates.syntax import find_expression_secrets, is_template, split_endpoint

MAX_DEFAULT_CONNECT_TIMEOUT = 10.0

BrokerName = Literal["nats", "redis", "rabbitmq"]
AmqpName = Annotated[Text, AfterValidator(validate_name_length)]


_UPPERCASE = parse_text_with(lambda text: text.strip().upper())


def _validate_content_type(text: str) -> str:
    if text.strip().lower() in ("auto", "none"):
        return text.strip().lower()
    if not re.fullmatch(r"[\w.+-]+/[\w.+-]+( *;[ -~]*)?", text, re.ASCII):
        raise ValueError('must be auto, none or a media type, such as "text/plain"')
    return text


ContentType = Annotated[str, AfterValidator(_validate_content_type)]


def _parse_subjects(value: object) -> object:
    subjects = value if isinstance(value, list | tuple) else [value]
    if not subjects or not all(isinstance(subject, str) and subject.strip() for subject in subjects):
        raise ValueError('must be one subject or a list, such as ["orders.paid", "orders.refunded"]')
    return subjects


Subjects = Annotated[
    tuple[Text, ...],
    BeforeValidator(_parse_subjects),
    serialize_as(lambda subjects: list(subjects) if len(subjects) > 1 else subjects[0]),
]


class SubscriptionConfig(ConfigModel):
    subjects: Subjects = Field(
        alias="subject",
        description="The NATS subject (wildcards are allowed), Redis stream key or RabbitMQ queue. On NATS "
        "2.10 and later it can be a list of one stream's subjects, which requires `name`.",
    )
    endpoint: EndpointTemplate = Field(
        "",
        repr=False,
        description="The URL to which each message is sent. Its path and query can be a template. "
        "Required, except with `requests`.",
    )
    method: Annotated[Literal["POST", "PUT", "PATCH", "DELETE", "GET"], _UPPERCASE] = Field(
        "POST", description="`POST`, `PUT`, `PATCH`, `DELETE` or `GET`, which sends no body."
    )
    body: Body = Field(
        None,
        repr=False,
        description="A template, or a block of templates that is sent as JSON. If unset or `none`, the body "
        "is the payload, byte for byte.",
    )
    filter: Filter = Field(
        None, description="An expression. A message for which it is false is acked without a request."
    )
    healthy_when: ResponseCondition = Field(
        None, description="An expression on `response` that must be true as well as the status being healthy."
    )
    default_content_type: ContentType = Field(
        "auto",
        description="The `Content-Type` where neither `headers` nor the message has one: a media type, "
        "`none`, or `auto`, which is `application/json` for a JSON object or array, as frameworks expect.",
    )
    compression: Annotated[Literal["none", "gzip", "zstd"], CASE_INSENSITIVE] = Field(
        "none", description="`gzip`, `zstd` or `none`, which every receiver accepts."
    )
    name: Text = Field(
        default_factory=lambda values: next(iter(values.get("subjects", ())), ""),
        description="The unique name of the subscription in commands and logs. If unset, it is the subject.",
    )
    broker: Annotated[BrokerName, CASE_INSENSITIVE] = Field(
        "nats",
        description="`nats`, `redis` or `rabbitmq`. If unset, it is the only broker that has a block.",
    )
    durable_name: Text = Field(
        "stan-http-forwarder",
        description="Identifies the consumer position, together with `queue-group` and `name`. The default "
        "is that of stan-http-forwarder's image.",
    )
    queue_group: Text = Field(
        "stan-http-forwarder",
        description="Processes with the same `queue-group`, `durable-name` and `name` share the messages. "
        "The default is that of stan-http-forwarder's image.",
    )
    start: StartField = Field(
        "all",
        description="The initial consumer position: `all`, `new`, an RFC 3339 time or, on Redis, an entry "
        "ID. `all` skips nothing. Not for RabbitMQ.",
    )
    strategy: Annotated[Literal["ack", "fire-forget"], CASE_INSENSITIVE] = Field(
        "ack",
        description="`ack` (at least once) retries until the status is healthy. `fire-forget` (at most once) "
        "acks first and makes one attempt.",
    )
    healthy_status: Statuses = Field(
        frozenset(range(200, 300)),
        description="The statuses and status classes that count as delivered. The default is HTTP's success "
        "class.",
    )
    rate_limit: RateLimit = Field(
        Rate(10, 1.0),
        description="`N/duration` or `none`, across all processes and including retries. The default is "
        "stan-http-forwarder's, and keeps a backlog from overloading the endpoint.",
    )
    rate_limit_group: Annotated[Text | None, ALLOW_NONE] = Field(
        None,
        description="A name in `rate-limit-groups`, whose limit this subscription shares. `rate-limit` then "
        "defaults to `none`; if it is written, both apply.",
    )
    burst: Count = Field(
        1, description="The number of requests that the rate limit allows back to back. 1 spaces them evenly."
    )
    concurrency: Count = Field(
        64,
        description="The maximum number of requests in flight per process. 64 keeps a fast endpoint busy and "
        "is within the limits of common servers.",
    )
    timeout: PositiveDuration = Field(
        5.0,
        description="The time from sending a request to the end of its response. The default is that of "
        "stan-http-forwarder's image.",
    )
    connect_timeout: PositiveDuration = Field(
        default_factory=lambda values: min(values.get("timeout", math.inf), MAX_DEFAULT_CONNECT_TIMEOUT),
        description="The time for DNS, TCP, a proxy tunnel and TLS together. If unset, it is `timeout`, but "
        "at most 10s. Its expiry never counts as an attempt.",
    )
    lease: Annotated[Duration, require_min_duration(1)] = Field(
        30.0,
        description="The time after which a crashed process's messages are redelivered to another. A running "
        "process renews the lease, so it may be shorter than `timeout`. 30s is longer than a broker's leader "
        "election. Not for RabbitMQ.",
    )
    headers: HeadersField = Field(
        HeadersConfig(),
        description='A list in which `"Name: value"` sets a header and a bare `"Name"` passes the message\'s '
        'header through, or a block of names and values. A value can be a template, and `"Prefix-*"` '
        "passes a family through.",
    )
    retry: RetryConfig = Field(
        default_factory=RetryConfig, description="The retry policy for a failed message."
    )
    outage: OptionalOutageConfig = Field(
        default_factory=OutageConfig,
        description="The circuit breaker: which failures are attributed to the endpoint and not to the "
        "message. `none` turns it off, and counts every failed request as an attempt.",
    )
    dead_letter: DeadLetterConfig = Field(
        default_factory=DeadLetterConfig, description="When a message is moved to the dead-letter store."
    )
    history: Annotated[HistoryConfig | None, ALLOW_NONE] = Field(
        None,
        description="Stores a record of each attempt, for `shf history`. `none` overrides `defaults`. "
        "Not for RabbitMQ.",
    )
    ordering: OrderingField = Field(
        OrderingConfig(),
        description="Which messages are delivered in stream order: `none`, `strict`, `subject`, "
        '`"header:NAME"` or `"json:PATH"`. `none` is fastest, and has no head-of-line blocking. Not for '
        "RabbitMQ.",
    )
    paused: bool = Field(
        False,
        description="Stops delivery in every process. Messages wait in the broker.",
    )
    signing_secrets: SigningSecrets = Field(
        (), description="Adds a Standard Webhooks signature to each request for each `whsec_` secret."
    )
    oauth2: Annotated[OAuth2Config | None, ALLOW_NONE] = Field(
        None,
        description="Sends a bearer token from the OAuth2 client credentials grant. `none` overrides "
        "`defaults`.",
    )
    tls: Annotated[TlsConfig | None, ALLOW_NONE] = Field(
        None, description="Certificates for an `https://` endpoint. If unset, the system's CAs are trusted."
    )
    http2: bool = Field(
        False,
        description="Uses HTTP/2 if an `https://` endpoint offers it. That needs fewer connections, but is "
        "slower, and one broken connection fails many requests.",
    )
    cloudevents: bool = Field(False, description="Sends each message as a CloudEvent, in binary mode.")
    reply_subject: Text | None = Field(
        None, description="The subject, stream key or queue to which each healthy response is published."
    )
    max_reply_bytes: Size = Field(
        2**20,
        description="The maximum response size for `reply-subject`. A larger response dead-letters the "
        "message. The default is a NATS server's default maximum payload.",
    )
    batch: Annotated[BatchConfig | None, ALLOW_NONE] = Field(
        None, description="Sends multiple JSON messages in one request. `none` overrides `defaults`."
    )
    requests: Annotated[RequestQueueConfig | None, ALLOW_NONE] = Field(
        None,
        description="Makes the subscription a request queue: each message describes an HTTP request. Not for "
        "RabbitMQ.",
    )
    stream: Annotated[Text, AfterValidator(validate_nats_name)] | None = Field(
        None,
        description="NATS only: the stream to consume. If unset, it is the stream that stores the subject.",
    )
    body_field: Text = Field(
        "data", description="Redis only: the entry field that contains the body. Most producers use `data`."
    )
    exchange: AmqpName | None = Field(None, description="RabbitMQ only: an exchange to bind the queue to.")
    routing_key: AmqpName | None = Field(None, description="RabbitMQ only: the routing key of that binding.")
    group_rate: Rate | None = Field(None, exclude=True)
    """The limit of `rate_limit_group`."""
    storage_name: str | None = Field(None, exclude=True)
    """What replaces a derived `name` in `storage_id`, so that adding a subscription moves no other."""

    @property
    def subject(self) -> str:
        """The only subject or, for display, all of them."""
        return ", ".join(self.subjects)

    @property
    def storage_id(self) -> str:
        """The stable ID in every name that is stored in a broker. Changing it orphans users' state."""
        name = self.storage_name or self.name
        slug = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")[:40]
        identity = json.dumps([self.durable_name, self.queue_group, name])
        return f"{slug}_{hashlib.sha256(identity.encode()).hexdigest()[:10]}"

    @property
    def has_explicit_queue_group(self) -> bool:
        """Whether the subscription or `defaults` sets `queue-group`, even to its default value."""
        return "queue_group" in self.model_fields_set

    @property
    def urls(self) -> tuple[str, ...]:
        """The endpoint, or its origin if it is a template, or the allowed URL prefixes of a request queue."""
        if self.requests:
            return self.requests.allow_urls
        return (split_endpoint(self.endpoint)[0] if is_template(self.endpoint) else self.endpoint,)

    @property
    def has_templates(self) -> bool:
        """Whether the request, or whether there is one, depends on an expression."""
        return bool(self.filter or self.body or self.headers.templates or is_template(self.endpoint))

    @property
    def stores_dead_letters(self) -> bool:
        retry = self.retry
        causes = retry.max_attempts, retry.max_age, self.dead_letter.on_status, self.batch, self.reply_subject
        return self.strategy == "ack" and (any(causes) or self.has_templates or self.requests is not None)

    @property
    def configured_header_names(self) -> frozenset[str]:
        """The lowercase names of the headers that any config key sets, which a message cannot override."""
        names = self.headers.static_names
        if self.oauth2 or urlsplit(self.endpoint).username is not None:
            names |= {"authorization"}
        return names | SIGNATURE_HEADERS if self.signing_secrets else names

    def dump_effective(self) -> dict[str, Any]:
        data = super().dump_effective()
        for key, _ in find_inapplicable_keys(self.broker, self.strategy):
            pop_dotted_key(data, key)
        if self.requests:
            del data["endpoint"]
        return data

    def _get_embedded_secrets(self) -> Iterator[str]:
        yield from (
            secret.get_secret_value().removeprefix(SIGNING_SECRET_PREFIX) for secret in self.signing_secrets
        )
        yield from get_url_secrets(self.endpoint)
        yield from self.headers.get_secrets()
        yield from find_expression_secrets(f"{self.filter} {self.healthy_when}")
        yield from self.body.secrets if self.body else ()
