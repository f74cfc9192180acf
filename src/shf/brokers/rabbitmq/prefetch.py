"""Computes a consumer's prefetch count: the maximum number of its unacked messages."""

import math

from shf.brokers.buffers import MAX_PREFETCH_BYTES, PREFETCH_WINDOW
from shf.config import SubscriptionConfig

MAX_BUFFERED_MESSAGES = 512
MAX_IN_TRANSIT_MESSAGES = 2048
# An ack waits for the previous batch of acks, and then for the message that it frees credit for. The third
# leaves room to grow, since the rate is measured under the current count.
ROUND_TRIPS_PER_CREDIT = 3
MAX_PREFETCH_COUNT = 2**16 - 1
# A prefetch count does not limit bytes, and the next messages may be much larger than the last.
MAX_LOOKAHEAD_PREFETCH = 1024


def get_steady_prefetch(
    subscription: SubscriptionConfig,
    held_count: int,
    ack_rate: float,
    message_size: float,
    round_trip_time: float = 0,
) -> int:
    """Return the prefetch count for normal operation.

    It covers the concurrency slots that are busy or that the rate limit can fill soon, plus
    `PREFETCH_WINDOW` seconds at `ack_rate` acks per second, plus what is in transit at that rate.
    `message_size` is 0 until it is known.
    """
    batch_size = 1
    if (batch := subscription.batch) and message_size:
        batch_size = min(batch.max_messages, math.ceil(batch.max_bytes / message_size))
    sendable_count = subscription.concurrency * batch_size
    if (rate := subscription.rate_limit) is not None:
        permit_count = max(subscription.burst, math.ceil(PREFETCH_WINDOW * rate.count / rate.period))
        sendable_count = min(sendable_count, 2 * held_count + permit_count * batch_size)
    in_transit_count = min(ack_rate * round_trip_time * ROUND_TRIPS_PER_CREDIT, MAX_IN_TRANSIT_MESSAGES)
    buffered_count = min(
        min(ack_rate * PREFETCH_WINDOW, MAX_BUFFERED_MESSAGES) + in_transit_count,
        MAX_PREFETCH_BYTES / (message_size + 1),
    )
    # Whole batches only: a remainder would exceed `max-wait` and occupy a slot as a small batch.
    request_count = (sendable_count + int(buffered_count)) // batch_size
    return min(request_count * batch_size, MAX_PREFETCH_COUNT)


def get_lookahead_prefetch(demand: int, message_size: float) -> int:
    """Return the prefetch count for a caller that holds all its messages and waits for `demand` more."""
    return min(demand, MAX_LOOKAHEAD_PREFETCH, int(MAX_PREFETCH_BYTES / (message_size + 1)))
