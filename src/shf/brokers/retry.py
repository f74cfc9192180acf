"""Retries a broker call that follows an HTTP response, because its failure would repeat the request."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

from shf.brokers.errors import BrokerError, NonRetryableBrokerError
from shf.core.backoff import exponential_delays

BROKER_RETRY_TIMEOUT = 120.0
"""In seconds: longer than a broker's restart."""
INITIAL_RETRY_DELAY = 0.1
MAX_RETRY_DELAY = 2.0
WARNING_INTERVAL = 30.0


async def retry_broker_call(
    call: Callable[[], Awaitable[None]], on_retry: Callable[[BrokerError], None], timeout: float
) -> None:
    """Raise the BrokerError of `call` if it is not retryable, or once `timeout` seconds have passed."""
    deadline = monotonic() + timeout
    for delay in exponential_delays(INITIAL_RETRY_DELAY, MAX_RETRY_DELAY):
        try:
            await call()
            return
        except BrokerError as error:
            if isinstance(error, NonRetryableBrokerError) or monotonic() >= deadline:
                raise
            on_retry(error)
        await asyncio.sleep(delay)
