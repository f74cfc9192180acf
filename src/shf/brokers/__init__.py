"""The broker contract and one package per broker. Only these packages import a broker's client library."""

import re
import shlex
import sys
from importlib import import_module
from importlib.util import find_spec
lazy from importlib.metadata import PackageNotFoundError, requires

from shf.brokers.base import Broker
from shf.config import ConfigError, ForwarderConfig

DISTRIBUTION_NAME = "stream-http-forwarder"

# By broker kind, which is also the name of its extra: the broker class and the client library's module.
_BROKERS = {
    "nats": ("nats.NatsBroker", "nats"),
    "redis": ("redis.RedisBroker", "redis"),
    "rabbitmq": ("rabbitmq.RabbitMQBroker", "aiormq"),
}


def check_client_libraries(config: ForwarderConfig) -> None:
    """Raise ConfigError if `config` uses a broker whose extra is not installed."""
    kinds = sorted({subscription.broker for subscription in config.subscriptions})
    if missing_extras := [kind for kind in kinds if find_spec(_BROKERS[kind][1]) is None]:
        raise ConfigError(map(format_missing_extra_error, missing_extras))


def create_broker(kind: str, config: ForwarderConfig) -> Broker:
    """Create the broker of `kind`. Its client library is imported here, on first use."""
    package_name, class_name = _BROKERS[kind][0].split(".")
    broker: Broker = getattr(import_module(f"shf.brokers.{package_name}"), class_name)(config)
    return broker


def format_missing_extra_error(extra: str) -> str:
    problem = f"{extra} needs the [{extra}] extra of {DISTRIBUTION_NAME}, which is not installed"
    # shf is not on PyPI, so `pip install NAME[extra]` could fetch an unrelated package of that name.
    if not (requirements := _get_extra_requirements(extra)):
        return f"{problem}: install shf again from its wheel or source directory, with that extra"
    if find_spec("pip") is None:  # uv creates environments without pip.
        command = ["uv", "pip", "install", "--python", sys.executable]
    else:
        command = [sys.executable, "-m", "pip", "install"]
    return f"{problem}: run {shlex.join([*command, *requirements])}"


def _get_extra_requirements(extra: str) -> list[str]:
    """Return the requirements that `extra` adds, or an empty list if shf's metadata is not installed."""
    try:
        requirements = requires(DISTRIBUTION_NAME) or []
    except PackageNotFoundError:
        return []
    pattern = re.compile(rf"""(.+?)\s*;\s*extra == ['"]{extra}['"]""")
    return [match[1] for requirement in requirements if (match := pattern.fullmatch(requirement))]
