"""Applies each block's rules to a config and its nested blocks."""

from collections.abc import Iterator

from shf.config.constraints.base import ConstraintViolation
from shf.config.constraints.nats import check_nats
from shf.config.constraints.rabbitmq import check_rabbitmq
from shf.config.constraints.redis import check_redis
from shf.config.constraints.subscription import check_retry, check_subscription
from shf.config.constraints.tls import check_tls_files
from shf.config.schema.base import ConfigModel
from shf.config.schema.nats import NatsConfig
from shf.config.schema.rabbitmq import RabbitMQConfig
from shf.config.schema.redis import RedisConfig
from shf.config.schema.retry import RetryConfig
from shf.config.schema.subscription import SubscriptionConfig
from shf.config.schema.tls import TlsConfig


def find_violations(config: ConfigModel, prefix: str = "") -> Iterator[ConstraintViolation]:
    """Yield the violations of `config` and of its nested blocks, with dotted keys."""
    for keys, message in _check_block(config):
        yield ConstraintViolation(tuple(prefix + key for key in keys), message)
    for name, value in config:
        if isinstance(value, ConfigModel):
            yield from find_violations(value, f"{prefix}{name.replace('_', '-')}.")


def _check_block(config: ConfigModel) -> Iterator[ConstraintViolation]:
    match config:
        case SubscriptionConfig():
            yield from check_subscription(config)
        case RetryConfig():
            yield from check_retry(config)
        case TlsConfig():
            yield from check_tls_files(config)
        case NatsConfig():
            yield from check_nats(config)
        case RedisConfig():
            yield from check_redis(config)
        case RabbitMQConfig():
            yield from check_rabbitmq(config)
