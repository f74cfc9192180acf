"""Detects whether any process consumes a subscription, over core NATS, which stores nothing."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from shf.brokers.errors import BrokerConnectionError
from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.codec import encode_publish
from shf.brokers.nats.connection import NoRespondersError, PermissionDeniedError
from shf.core.encoding import encode

PRESENCE_PROBE_TIMEOUT = 1.0


async def announce_presence(api: JetStreamApi, storage_id: str, on_message: Callable[[], None]) -> None:
    """Subscribe to the presence subject of `storage_id` until cancelled, and never respond."""
    # The consumer's other tasks report a closed connection. At max_subscriptions it must fail, or a seek
    # would not detect it.
    with suppress(BrokerConnectionError, PermissionDeniedError):
        await api.connection.run_subscription(_get_presence_subject(api, storage_id), lambda *_: on_message())


def notify_consumers(api: JetStreamApi, storage_id: str) -> None:
    """Have each process that consumes the subscription call its `on_message`. Nothing confirms that."""
    api.connection.write(encode_publish(_get_presence_subject(api, storage_id), b"", b"", b""))


async def has_active_consumer(api: JetStreamApi, storage_id: str) -> bool:
    """Return whether any process subscribes to the presence subject of `storage_id`.

    A 503 No Responders status means False; a timeout after `PRESENCE_PROBE_TIMEOUT` seconds means True.
    """
    try:
        async with asyncio.timeout(PRESENCE_PROBE_TIMEOUT):
            await api.connection.request(_get_presence_subject(api, storage_id))
    except NoRespondersError:
        return False
    except TimeoutError:
        pass
    return True


def _get_presence_subject(api: JetStreamApi, storage_id: str) -> bytes:
    # Every account that can use JetStream may subscribe to an inbox.
    return encode(f"{api.connection.inbox_prefix}.shf.{api.scope}.{storage_id}")
