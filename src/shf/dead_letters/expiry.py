"""Deletes the dead letters that are older than `dead-letter.max-age`."""

import asyncio
import time

import structlog

from shf.brokers.base import Broker
from shf.brokers.errors import BrokerConnectionError, BrokerError
from shf.brokers.record import CorruptDeadLetter
from shf.config import SubscriptionConfig

PASSES_PER_MAX_AGE = 10
MAX_PASS_SPACING = 3600.0


async def run_expiry_loop(broker: Broker, subscription: SubscriptionConfig, max_age: float) -> None:
    """Run until cancelled. A pass reads all of an unordered store, so passes are spaced."""
    log = structlog.get_logger(subscription=subscription.name)
    min_delay = min(max_age / PASSES_PER_MAX_AGE, MAX_PASS_SPACING)
    while True:
        oldest_age = max_age
        try:
            deleted_count, oldest_age = await _delete_expired(broker, subscription, max_age)
            if deleted_count:
                log.warning("dead letters expired", count=deleted_count)
        except BrokerConnectionError:
            pass  # The worker reports it.
        except BrokerError as error:
            log.warning("cannot delete expired dead letters", cause=str(error))
        await asyncio.sleep(max(min_delay, max_age - oldest_age))


async def _delete_expired(
    broker: Broker, subscription: SubscriptionConfig, max_age: float
) -> tuple[int, float]:
    """Return their number, and the age in seconds of the oldest that remains."""
    now, deleted_count, oldest_age = time.time(), 0, 0.0
    async with broker.open_dead_letters(subscription) as cursor:
        async for page in cursor:
            # A record that cannot be decoded has no known age.
            ages = [
                (now - item.dead_lettered_at / 1e9, item)
                for item in page
                if not isinstance(item, CorruptDeadLetter)
            ]
            if expired := [item for age, item in ages if age >= max_age]:
                await cursor.delete(expired)
                deleted_count += len(expired)
            oldest_age = max([oldest_age, *(age for age, _ in ages if age < max_age)])
            if cursor.is_ordered and len(expired) < len(ages):
                break
    return deleted_count, oldest_age
