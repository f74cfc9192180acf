"""How long a failed message waits: by the retry settings, or by the endpoint's Retry-After."""

from email.utils import mktime_tz, parsedate_tz

from shf.config import RetryConfig
from shf.core.models import DeliveryResult

RETRY_AFTER_STATUSES = frozenset({429, 503})


def get_backoff_delay(retry: RetryConfig, failure_count: int, random_fraction: float) -> float:
    """Return the seconds to wait after failure number `failure_count`, with jitter by `random_fraction`."""
    jitter_factor = 1 + retry.jitter * (2 * random_fraction - 1)
    if retry.schedule:
        return retry.schedule[min(failure_count, len(retry.schedule)) - 1] * jitter_factor
    # Capped before the jitter too, so that messages that have reached the cap still spread out.
    return min(min(_get_base_delay(retry, failure_count), retry.max) * jitter_factor, retry.max)


def _get_base_delay(retry: RetryConfig, failure_count: int) -> float:
    try:
        match retry.backoff:
            case "fixed":
                return retry.initial
            case "polynomial":
                return retry.initial + float(failure_count) ** retry.power  # type: ignore[no-any-return]
            case _:
                return retry.initial * float(retry.factor) ** (failure_count - 1)
    except OverflowError:
        return retry.max


def get_retry_after_delay(result: DeliveryResult, unix_now: float, max_delay: float) -> float:
    """Return the delay in seconds from the Retry-After header of `result`; 0 if it is absent or invalid."""
    if result.retry_after is None or result.status not in RETRY_AFTER_STATUSES:
        return 0
    value = result.retry_after.strip()
    if value.isascii() and value.replace(".", "", 1).isdigit():
        return min(float(value), max_delay)
    try:
        date = parsedate_tz(value)
        return 0 if date is None else max(0, min(mktime_tz(date) - unix_now, max_delay))
    except ValueError, OverflowError:
        return 0
