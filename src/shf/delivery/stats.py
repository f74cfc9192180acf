"""A subscription's statistics since the process started. Plain numbers, as they are on the hot path."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from time import monotonic, time, time_ns

from shf.core.models import DeliveryResult, ErrorKind, Message, SendMessage

REQUEST_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)
DELAY_BOUNDS = (0.01, 0.05, 0.25, 1.0, 5.0, 15.0, 60.0, 300.0, 1800.0, 7200.0, 86400.0)
AGGREGATION_BATCH_SIZE = 256
MAX_STORED_FAILURES = 10
MAX_TEXT_LENGTH = 200
RECENT_WINDOW = 30
"""Seconds."""


@dataclass(frozen=True, slots=True)
class RecentFailure:
    """The fields are those of `GET /api/failures`."""

    time: int
    """Unix nanoseconds."""
    message: str
    subject: str
    attempt: int
    cause: str
    response: str
    next_try: str


@dataclass(frozen=True, slots=True)
class FailureSummary:
    failure_count: int
    request_count: int
    cause: str


@dataclass(slots=True)
class _Bucket:
    second: int
    success_count: int = 0
    failure_counts: dict[str, int] = field(default_factory=dict)


class RecentResults:
    """The results of the last `RECENT_WINDOW` seconds, in buckets of one second. Times are Unix seconds."""

    def __init__(self) -> None:
        self.bucket = _Bucket(0)
        """That of the current second, while the time is before `bucket_end`."""
        self.bucket_end = 0.0
        self._buckets: deque[_Bucket] = deque(maxlen=RECENT_WINDOW + 1)

    def select_bucket(self, now: float) -> None:
        if self.bucket.second != int(now):
            self.bucket, self.bucket_end = _Bucket(int(now)), int(now) + 1.0
            self._buckets.append(self.bucket)

    def record_failure(self, cause: str, now: float) -> None:
        self.select_bucket(now)
        self.bucket.failure_counts[cause] = self.bucket.failure_counts.get(cause, 0) + 1

    def get_failure_summary(self, now: float) -> FailureSummary | None:
        """Return None unless most of the results were failures."""
        buckets = [bucket for bucket in self._buckets if 0 <= now - bucket.second <= RECENT_WINDOW]
        causes = sum(
            (Counter(bucket.failure_counts) for bucket in buckets if bucket.failure_counts), Counter[str]()
        )
        failure_count, success_count = causes.total(), sum(bucket.success_count for bucket in buckets)
        if failure_count <= success_count:
            return None
        return FailureSummary(failure_count, failure_count + success_count, causes.most_common(1)[0][0])


class Histogram:
    """Samples are only appended as they come: sorting many at once is cheaper than bisecting for each."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.pending_samples: list[float] = []
        self.counts = [0] * (len(bounds) + 1)
        """Cumulative, as of the last `aggregate`. The last has no bound."""
        self.total = 0.0

    def aggregate(self) -> None:
        samples = self.pending_samples
        samples.sort()
        for index, bound in enumerate((*self.bounds, math.inf)):
            self.counts[index] += bisect_right(samples, bound)
        # A delay is negative when the broker's clock is ahead of this host's.
        self.total += sum(samples[bisect_right(samples, 0) :])
        samples.clear()


class RequestMetrics:
    """What is measured only for the admin server."""

    def __init__(self) -> None:
        self.in_flight_message_count = 0
        self.delivered_at = -math.inf
        self.response_counts: defaultdict[int | ErrorKind | None, int] = defaultdict(int)
        self.request_duration = Histogram(REQUEST_BOUNDS)
        self.delivery_delay = Histogram(DELAY_BOUNDS)
        self.recent_failures: deque[RecentFailure] = deque(maxlen=MAX_STORED_FAILURES)

    def instrument(self, send: SendMessage, healthy_statuses: frozenset[int]) -> SendMessage:
        response_counts = self.response_counts
        durations, delays = self.request_duration.pending_samples, self.delivery_delay.pending_samples

        async def send_and_measure(message: Message) -> DeliveryResult:
            message_count = message.message_count
            self.in_flight_message_count += message_count
            started_at = monotonic()
            try:
                result = await send(message)
            finally:
                self.in_flight_message_count -= message_count
            ended_at, status = monotonic(), result.status
            durations.append(ended_at - started_at)
            response_counts[status or result.error_kind] += 1
            if status in healthy_statuses:
                self.delivered_at = ended_at
                if (published_at := message.timestamp) is not None:
                    delays.append(time() - published_at * 1e-9)
                    if message_count > 1:
                        delays.extend(delays[-1:] * (message_count - 1))
            if len(durations) * message_count >= AGGREGATION_BATCH_SIZE:
                self.request_duration.aggregate()
                self.delivery_delay.aggregate()
            return result

        return send_and_measure

    def record_failure(self, message: Message, cause: str, response: bytes, next_try: str) -> None:
        self.recent_failures.append(
            RecentFailure(
                time_ns(),
                message.display_id[:MAX_TEXT_LENGTH],
                message.subject[:MAX_TEXT_LENGTH],
                message.attempt,
                cause[:MAX_TEXT_LENGTH],
                response[:MAX_TEXT_LENGTH].decode(errors="replace"),
                next_try,
            )
        )


@dataclass(slots=True)
class DeliveryStats:
    """It outlives the subscription's workers. Counts are of messages."""

    metrics: RequestMetrics | None = None
    recent: RecentResults = field(default_factory=RecentResults)
    delivered_count: int = 0
    failure_count: int = 0
    """Failed requests that made no dead letter."""
    retry_count: int = 0
    dead_letter_count: int = 0
    filtered_count: int = 0
    dropped_history_count: int = 0

    @property
    def outcome_counts(self) -> Counter[str]:
        counts = Counter(
            delivered=self.delivered_count, failed=self.failure_count, dead=self.dead_letter_count
        )
        if self.filtered_count:
            counts["filtered"] = self.filtered_count
        return counts

    def instrument(self, send: SendMessage, healthy_statuses: frozenset[int]) -> SendMessage:
        return send if self.metrics is None else self.metrics.instrument(send, healthy_statuses)
