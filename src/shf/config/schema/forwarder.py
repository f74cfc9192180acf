"""The `forwarder` block, which is the root of the config, and its `log` block."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, InstanceOf, PlainValidator

from shf.config.schema.admin import AdminConfig
from shf.config.schema.base import ConfigModel
from shf.config.schema.nats import NatsConfig
from shf.config.schema.rabbitmq import RabbitMQConfig
from shf.config.schema.redis import RedisConfig
from shf.config.schema.subscription import BrokerName, SubscriptionConfig
from shf.config.schema.values import CASE_INSENSITIVE, Duration, parse_text_with, serialize_as
from shf.config.source import ConfigSource
from shf.core.units import Rate, parse_rate

_WARN_ALIAS = parse_text_with(lambda level: "warning" if level == "warn" else level)


def _parse_rate_limit_groups(value: object) -> tuple[tuple[str, Rate], ...]:
    if not isinstance(value, dict) or not all(isinstance(text, str) for text in value.values()):
        raise ValueError('must be a block of names and rates, such as { partner = "100/1s" }')
    groups = {}
    for name, text in value.items():
        try:
            groups[name] = parse_rate(text)
        except ValueError as error:
            raise ValueError(f"{name} {error}") from None
    return tuple(groups.items())


RateLimitGroups = Annotated[
    tuple[tuple[str, Rate], ...],
    PlainValidator(_parse_rate_limit_groups),
    serialize_as(lambda groups: {name: str(rate) for name, rate in groups}),
]


class LogConfig(ConfigModel):
    level: Annotated[Literal["debug", "info", "warning", "error"], _WARN_ALIAS, CASE_INSENSITIVE] = Field(
        "info",
        description="`debug`, `info`, `warning` or `error`. `info` logs summaries of successful deliveries; "
        "`debug` logs each one.",
    )
    format: Annotated[Literal["auto", "text", "json"], CASE_INSENSITIVE] = Field(
        "auto", description="`text`, `json` or `auto`, which is text on a terminal and JSON otherwise."
    )


class ForwarderConfig(ConfigModel):
    nats: NatsConfig = Field(
        default_factory=NatsConfig, description="NATS JetStream. `stan` is an alias of this block."
    )
    redis: RedisConfig | None = Field(None, description="Redis Streams, or Valkey.")
    rabbitmq: RabbitMQConfig | None = Field(None, description="RabbitMQ.")
    admin: AdminConfig | None = Field(
        None,
        description="The admin server: health checks, metrics, an API and a web page. An empty block enables "
        "it.",
    )
    log: LogConfig = Field(default_factory=LogConfig, description="The log level and format.")
    rate_limit_groups: RateLimitGroups = Field(
        (),
        description='Limits that several subscriptions share, over all processes: `{ NAME = "N/duration" }`.',
    )
    shutdown_grace: Duration = Field(
        20.0,
        description="How long shutdown waits for requests in flight. 20s ends before Kubernetes kills the "
        "process at 30s.",
    )
    # The loader sets these fields. `exclude` omits them from key validation and from the dump.
    subscriptions: tuple[SubscriptionConfig, ...] = Field((), exclude=True)
    warnings: tuple[str, ...] = Field((), exclude=True)
    source: InstanceOf[ConfigSource] | None = Field(None, exclude=True, repr=False)

    def list_secret_files(self) -> list[Path]:
        """Return the files of `$NAME_FILE` variables, and the endpoints' certificate files."""
        tls_configs = {subscription.tls for subscription in self.subscriptions if subscription.tls}
        certificate_paths = [path for tls_config in tls_configs for _, path in tls_config if path]
        return [*(self.source.secret_files if self.source else ()), *certificate_paths]

    def _get_embedded_secrets(self) -> Iterator[str]:
        return iter(self.source.secret_files.values() if self.source else ())

    def dump_effective(self) -> dict[str, Any]:
        unused_brokers = set(get_args(BrokerName)) - {
            subscription.broker for subscription in self.subscriptions
        }
        data = {key: value for key, value in super().dump_effective().items() if key not in unused_brokers}
        return data | {
            "subscriptions": [subscription.dump_effective() for subscription in self.subscriptions]
        }
