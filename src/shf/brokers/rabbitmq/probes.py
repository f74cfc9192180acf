"""Finds out what RabbitMQ would allow, without changing anything.

AMQP cannot query permissions or types. So each probe is a request with an argument that makes it fail, or
do nothing, only after RabbitMQ has checked what is of interest. RabbitMQ logs each failure.
"""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pamqp.commands import Basic

from shf.brokers.base import needs_rate_state
from shf.brokers.errors import BrokerError, NonRetryableBrokerError
from shf.brokers.rabbitmq.codec import OutgoingMessage
from shf.brokers.rabbitmq.connection import Connection
from shf.brokers.rabbitmq.delay_queues import get_delay_tier
from shf.brokers.rabbitmq.errors import NotFoundError, PreconditionFailedError
from shf.brokers.rabbitmq.publisher import Publisher
from shf.brokers.rabbitmq.queue_index import QueueIndex
from shf.brokers.rabbitmq.topology import (
    DEFAULT_BINDING_KEY,
    QUORUM_QUEUE_ARGUMENTS,
    Topology,
    get_dead_letter_queue_name,
    get_rate_state_queue_name,
    get_retry_queue_name,
)
from shf.config import SubscriptionConfig

PUBLISH_PROBE_TIMEOUT = 5.0

_INVALID_EXCHANGE_ARGUMENTS: dict[str, Any] = {"alternate-exchange": 0}
_BUILT_IN_EXCHANGE_TYPES = {
    "amq.direct": "direct",
    "amq.fanout": "fanout",
    "amq.headers": "headers",
    "amq.match": "headers",
    "amq.topic": "topic",
}


async def find_binding_warnings(subscription: SubscriptionConfig, connection: Connection) -> list[str]:
    """Warn of a wildcard in the binding key, if the exchange would compare it literally."""
    exchange, key = subscription.exchange, subscription.routing_key or DEFAULT_BINDING_KEY
    if not exchange or {"#", "*"}.isdisjoint(key.split(".")):
        return []
    try:
        if not await _is_direct_exchange(exchange, connection):
            return []
        cause = f"{exchange} is a direct exchange, which has no wildcards"
    except NonRetryableBrokerError:
        if subscription.routing_key:
            return []
        cause = f"the user may not read the type of {exchange}, and a direct exchange has no wildcards"
    return [
        f'{cause}: the binding key "{key}" matches only itself there; set routing-key to the publishers\' key'
    ]


async def validate_source_access(subscription: SubscriptionConfig, topology: Topology) -> None:
    """Raise NonRetryableBrokerError unless the subscription's queue can be declared, bound and consumed."""
    await _validate_consumable(subscription.subject, topology)
    if subscription.exchange:
        # Unbinding needs the same permissions as binding, and no binding has these arguments.
        arguments: dict[str, Any] = {"shf-probe": secrets.token_hex(8)}
        key = subscription.routing_key or DEFAULT_BINDING_KEY
        async with topology.connection.open_temporary_channel() as channel:
            with suppress(NotFoundError):
                await channel.call(
                    channel.raw.queue_unbind(subscription.subject, subscription.exchange, key, arguments)
                )


async def validate_storage(
    subscription: SubscriptionConfig, topology: Topology, publisher: Publisher
) -> None:
    """Raise BrokerError unless the rate state, retries, dead letters and replies can be stored."""
    index_queue = QueueIndex(subscription.subject, topology).queue
    if needs_rate_state(subscription):
        with _name_feature("the rate state"):
            await _validate_consumable(index_queue, topology)
            await _validate_consumable(get_rate_state_queue_name(subscription), topology)
            await _validate_publishing(publisher)
    if subscription.strategy != "ack":
        return
    with _name_feature("retries"):
        first_tier = get_delay_tier(next(iter(subscription.retry.schedule), subscription.retry.initial))
        await _validate_consumable(index_queue, topology)
        await _validate_consumable(get_retry_queue_name(subscription.subject, first_tier), topology)
        await _validate_publishing(publisher)
    if subscription.stores_dead_letters:
        with _name_feature("dead letters"):
            await _validate_consumable(get_dead_letter_queue_name(subscription), topology)
    if subscription.reply_subject:
        with _name_feature("replies"):
            await _validate_declarable(subscription.reply_subject, topology)


@contextmanager
def _name_feature(feature: str) -> Iterator[None]:
    try:
        yield
    except BrokerError as error:
        raise type(error)(f"{feature} cannot be stored: {error}") from None


async def _is_direct_exchange(exchange: str, connection: Connection) -> bool:
    """Raises NonRetryableBrokerError without the configure permission."""
    if exchange in _BUILT_IN_EXCHANGE_TYPES:
        return _BUILT_IN_EXCHANGE_TYPES[exchange] == "direct"
    async with connection.open_temporary_channel() as channel:
        try:
            # A different type is the first mismatch that RabbitMQ reports.
            await channel.call(
                channel.raw.exchange_declare(
                    exchange, exchange_type="direct", arguments=_INVALID_EXCHANGE_ARGUMENTS
                )
            )
        except PreconditionFailedError as error:
            return "inequivalent arg 'type'" not in str(error)
    return True


async def _validate_consumable(queue: str, topology: Topology) -> None:
    await _validate_declarable(queue, topology)
    with suppress(NotFoundError):  # RabbitMQ checks the read permission first.
        await topology.validate_queue_type(queue)


async def _validate_declarable(queue: str, topology: Topology) -> None:
    """If `queue` is missing, check the configure permission and the vhost's queue limit."""
    if await topology.get_ready_count(queue) is not None:
        return
    async with topology.connection.open_temporary_channel() as channel:
        try:
            # A quorum queue cannot be auto-delete, which RabbitMQ checks last.
            await channel.call(
                channel.raw.queue_declare(
                    queue, durable=True, auto_delete=True, arguments=QUORUM_QUEUE_ARGUMENTS
                )
            )
        except PreconditionFailedError as error:
            if "queue limit" in str(error):
                raise NonRetryableBrokerError(str(error)) from None


async def _validate_publishing(publisher: Publisher) -> None:
    """Publish to a queue that does not exist, which needs the write permission and no resource alarm."""
    routing_key = f"shf.probe.{secrets.token_hex(8)}"
    try:
        async with asyncio.timeout(PUBLISH_PROBE_TIMEOUT):
            for _ in range(2):  # An alarm blocks a connection only after its first message.
                with suppress(NotFoundError):
                    await publisher.publish(routing_key, [OutgoingMessage(b"", Basic.Properties())])
    except TimeoutError:
        raise BrokerError(
            f"RabbitMQ did not respond to a publish within {PUBLISH_PROBE_TIMEOUT:g}s; "
            "it may have a memory or disk alarm"
        ) from None
