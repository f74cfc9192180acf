"""Delays for retrying an internal operation, such as a connect. A message's backoff is in delivery/."""

from collections.abc import Iterator


def exponential_delays(initial_delay: float, max_delay: float) -> Iterator[float]:
    """Yield `initial_delay` seconds, and then twice the previous delay up to `max_delay`, without end."""
    delay = min(initial_delay, max_delay)
    while True:
        yield delay
        delay = min(2 * delay, max_delay)
