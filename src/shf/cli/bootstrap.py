"""Sets up a command: loads the config, finds the subscription and opens its broker."""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any
lazy import difflib

import click
import uvloop

from shf.brokers import check_client_libraries, create_broker
from shf.brokers.base import Broker
from shf.brokers.errors import BrokerError
from shf.cli.errors import BadInputError, translate_config_error
from shf.config import ConfigError, ForwarderConfig, SubscriptionConfig, load_config
from shf.core.encoding import escape_unprintable
from shf.core.logging import silence_libraries

MAX_SUGGESTION_COUNT = 10


def load_command_config(config_path: Path | None) -> ForwarderConfig:
    """Load the config at `config_path`, or the default one. Raises BadInputError."""
    try:
        config = load_config(config_path)
        check_client_libraries(config)
    except ConfigError as error:
        raise translate_config_error(error) from None
    return config


def find_subscription(config: ForwarderConfig, name: str) -> SubscriptionConfig:
    """Return the subscription called `name`, or raise BadInputError with the closest names."""
    subscriptions = {subscription.name: subscription for subscription in config.subscriptions}
    if name not in subscriptions:
        suggestions = ", ".join(difflib.get_close_matches(name, subscriptions, MAX_SUGGESTION_COUNT, 0))
        raise BadInputError(
            escape_unprintable(f"there is no subscription named {name}; the config has {suggestions}")
        )
    return subscriptions[name]


@asynccontextmanager
async def open_brokers(
    config: ForwarderConfig, subscriptions: Iterable[SubscriptionConfig]
) -> AsyncIterator[dict[str, Broker]]:
    """Yield the brokers of `subscriptions` by kind, and close them on exit."""
    async with AsyncExitStack() as stack:
        yield {
            kind: await stack.enter_async_context(create_broker(kind, config))
            for kind in {subscription.broker for subscription in subscriptions}
        }


def run_with_broker[T](
    config_path: Path | None,
    subscription_name: str,
    operation: Callable[[Broker, SubscriptionConfig], Awaitable[T]],
) -> T:
    """Like `run_coroutine`, for `operation` with the named subscription and its open broker."""
    config = load_command_config(config_path)
    subscription = find_subscription(config, subscription_name)

    async def run_operation() -> T:
        async with create_broker(subscription.broker, config) as broker:
            return await operation(broker, subscription)

    return run_coroutine(run_operation())


def run_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` in a new event loop. A BrokerError ends the command with exit code 1."""
    silence_libraries()
    try:
        return uvloop.run(coroutine)
    except BrokerError as error:
        raise click.ClickException(escape_unprintable(str(error))) from None
