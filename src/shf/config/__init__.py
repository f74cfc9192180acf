"""Loads a HOCON config into frozen, validated models. Other packages import only from this module."""

from shf.config.environment import list_variable_files
from shf.config.errors import ConfigError
from shf.config.hocon.document import DocumentReader, expand_patterns
from shf.config.loader import build_config, load_config, parse_config
from shf.config.replies import ReplyRoutes
from shf.config.schema.admin import Address, AdminConfig, parse_address
from shf.config.schema.base import ConfigModel
from shf.config.schema.batch import BatchConfig
from shf.config.schema.dead_letter import DeadLetterConfig
from shf.config.schema.forwarder import ForwarderConfig, LogConfig
from shf.config.schema.headers import (
    CONTROL_CHARACTER_PATTERN,
    FRAMING_HEADERS,
    HEADER_NAME_PATTERN,
    RESERVED_HEADERS,
    HeadersConfig,
)
from shf.config.schema.history import HistoryConfig
from shf.config.schema.nats import CreateStreamConfig, NatsConfig
from shf.config.schema.oauth2 import OAuth2Config
from shf.config.schema.ordering import OrderingConfig
from shf.config.schema.outage import OutageConfig
from shf.config.schema.rabbitmq import RabbitMQConfig
from shf.config.schema.redis import RedisConfig
from shf.config.schema.requests import RequestQueueConfig
from shf.config.schema.retry import RetryConfig
from shf.config.schema.signing import decode_signing_key
from shf.config.schema.start import EntryId
from shf.config.schema.subscription import BrokerName, SubscriptionConfig
from shf.config.schema.templates import BodyConfig
from shf.config.schema.tls import TlsConfig
from shf.config.schema.urls import get_url_secrets, redact_url

__all__ = [
    "CONTROL_CHARACTER_PATTERN",
    "FRAMING_HEADERS",
    "HEADER_NAME_PATTERN",
    "RESERVED_HEADERS",
    "Address",
    "AdminConfig",
    "BatchConfig",
    "BodyConfig",
    "BrokerName",
    "ConfigError",
    "ConfigModel",
    "CreateStreamConfig",
    "DeadLetterConfig",
    "DocumentReader",
    "EntryId",
    "ForwarderConfig",
    "HeadersConfig",
    "HistoryConfig",
    "LogConfig",
    "NatsConfig",
    "OAuth2Config",
    "OrderingConfig",
    "OutageConfig",
    "RabbitMQConfig",
    "RedisConfig",
    "ReplyRoutes",
    "RequestQueueConfig",
    "RetryConfig",
    "SubscriptionConfig",
    "TlsConfig",
    "build_config",
    "decode_signing_key",
    "expand_patterns",
    "get_url_secrets",
    "list_variable_files",
    "load_config",
    "parse_address",
    "parse_config",
    "redact_url",
]
