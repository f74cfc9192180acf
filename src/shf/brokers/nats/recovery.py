"""Recovers a consumer's unacked messages, which an ordered subscription must send before any newer one."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from time import monotonic

from structlog.typing import FilteringBoundLogger

from shf.brokers.base import SupportsPayloadReload
from shf.brokers.buffers import MAX_PREFETCH_BYTES
from shf.brokers.errors import BrokerError
from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.delivery import Delivery
from shf.brokers.nats.session import ConsumerSession
from shf.core.backoff import exponential_delays
from shf.core.concurrency import gather_or_cancel

INITIAL_POLL_DELAY = 0.01
MIN_POLLS_PER_LEASE = 30
# One lease, plus the time in which a frozen process's open pull request could have restarted it.
RECOVERY_TIMEOUT_LEASES = 2
RELOAD_RETRY_DELAY = 0.5
# Redelivery is slow with many messages pending, and a larger pull request can stall on a 2.9 server.
MAX_RECOVERY_BATCH_SIZE = 2000


class RecoveryQueue:
    """Sorts recovered messages, and keeps at most `MAX_PREFETCH_BYTES` of their payloads in memory.

    It returns only loaded messages, because an ordering key may come from the headers or the payload.
    """

    def __init__(self, loader: SupportsPayloadReload[Delivery]) -> None:
        self._loader = loader
        self._deliveries: deque[Delivery] = deque()
        self._added_bytes = 0

    def __len__(self) -> int:
        return len(self._deliveries)

    def __iter__(self) -> Iterator[Delivery]:
        return iter(self._deliveries)

    def add(self, deliveries: Iterable[Delivery]) -> None:
        if not self._deliveries:
            self._added_bytes = 0
        for delivery in deliveries:
            self._added_bytes += len(delivery.payload)
            if self._added_bytes > MAX_PREFETCH_BYTES:
                self._loader.unload_payload(delivery)
            self._deliveries.append(delivery)

    def sort(self) -> None:
        """Put live messages in stream order, and then replays in arrival order."""
        self._deliveries = deque(
            sorted(
                self,
                key=lambda delivery: (
                    delivery.stream_sequence if delivery.session.origin == "live" else math.inf
                ),
            )
        )

    def take_loaded(self, count: float = math.inf) -> list[Delivery]:
        """Remove and return up to `count` messages, stopping at the first unloaded one."""
        deliveries: list[Delivery] = []
        while self._deliveries and len(deliveries) < count:
            delivery = self._deliveries[0]
            if delivery.session.is_pending(delivery):
                if delivery.is_unloaded:
                    break
                deliveries.append(delivery)
            self._deliveries.popleft()
        return deliveries

    def drain(self) -> list[Delivery]:
        deliveries = list(self._deliveries)
        self._deliveries.clear()
        return deliveries

    async def fetch(self, count: int) -> list[Delivery]:
        """Reload and return up to `count` messages. Never raises, and loses nothing when cancelled."""
        if deliveries := self.take_loaded(count):
            return deliveries
        batch, batch_bytes = [], 0
        for delivery in islice(self, count):
            if delivery.session.is_pending(delivery) and batch_bytes < MAX_PREFETCH_BYTES:
                batch.append(delivery)
                batch_bytes += delivery.unloaded_bytes
        try:
            await gather_or_cancel(self._loader.reload_payload(delivery) for delivery in batch)
        except BrokerError:
            await asyncio.sleep(RELOAD_RETRY_DELAY)
        return self.take_loaded(count)


async def wait_for_unacked(
    api: JetStreamApi, session: ConsumerSession, log: FilteringBoundLogger, on_poll: Callable[[], None]
) -> None:
    """Wait until every unacked message of the consumer is pending in `session`, and enable gap detection.

    The server redelivers a message when its lease expires, and until then fills pull requests with new
    messages. So this requests one message at a time, with growing delays, until the redeliveries start.
    """
    max_delay = session.lease / MIN_POLLS_PER_LEASE
    delays = exponential_delays(2 * INITIAL_POLL_DELAY, max_delay)
    previous_missing_count, progress_at = 0, monotonic()
    while True:
        await session.ack_writer.flush()
        info = await session.consumer.refresh_info(api)
        on_poll()
        missing_count = session.count_missing(info)
        # A late ack from the previous leader makes the count too low, so it must also be stable.
        if missing_count <= 0 and missing_count == previous_missing_count:
            break
        if missing_count < previous_missing_count:
            delays, progress_at = exponential_delays(INITIAL_POLL_DELAY, max_delay), monotonic()
            session.request_batch(min(max(1, missing_count), MAX_RECOVERY_BATCH_SIZE))
        elif monotonic() - progress_at < RECOVERY_TIMEOUT_LEASES * session.lease:
            session.request_batch(1)
        else:
            cause = "a process without ordering has scheduled their retry, or is still renewing their lease"
            log.warning("some messages will be delivered out of order", count=missing_count, cause=cause)
            break
        previous_missing_count = missing_count
        await asyncio.sleep(next(delays))
    session.enable_gap_detection(info)
