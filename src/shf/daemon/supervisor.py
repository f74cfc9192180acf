"""Runs one subscription's worker, and replaces it after a reload, a pause or a crash."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from time import monotonic

import structlog

from shf.brokers.base import SupportsLossDetection
from shf.config import SubscriptionConfig
from shf.core.states import Blocker, WorkerState
from shf.delivery.stats import DeliveryStats, RequestMetrics
from shf.delivery.status import WorkerStatus
from shf.delivery.worker import Worker, get_drain_timeout

INITIAL_RESTART_DELAY = 0.5
MAX_RESTART_DELAY = 30.0


class Supervisor:
    """The next worker starts only after the previous one has ended, so their requests never overlap."""

    def __init__(
        self,
        subscription: SubscriptionConfig,
        create_worker: Callable[[SubscriptionConfig, DeliveryStats], Worker],
        *,
        has_metrics: bool,
        on_worker_exit: Callable[[], None] = lambda: None,
    ) -> None:
        self.subscription = subscription
        """As configured. In the worker's copy, `shf pause` also sets `paused`."""
        self.stats = DeliveryStats(RequestMetrics() if has_metrics else None)
        self.worker = create_worker(subscription, self.stats)
        self.is_stopping = False
        self._create_worker = create_worker
        self._on_worker_exit = on_worker_exit
        self._log = structlog.get_logger(subscription=subscription.name)
        self._next_worker: Worker | None = None
        self._is_paused_by_api = False
        self._was_ready = False
        self._previous_lost_count = 0
        self._crash_reason: str | None = None
        self._summarized_counts: Counter[str] = Counter()
        self._summarized_at = monotonic()

    async def run(self) -> None:
        """Run workers until one exits after `stop`. A `restart` before that exit cancels the stop."""
        delay = 0.0
        while True:
            started_at = monotonic() + delay
            try:
                await self.worker.run(delay)
            except Exception as error:
                is_crash_loop = delay and monotonic() - started_at < MAX_RESTART_DELAY
                delay = min(MAX_RESTART_DELAY, 2 * delay) if is_crash_loop else INITIAL_RESTART_DELAY
                self._crash_reason = (
                    f"{type(error).__name__}: the worker restarts after {delay:g}s; see the log"
                )
                self._log.exception("worker crashed", next_try=f"in {delay:g}s")
            else:
                delay, self._crash_reason = 0.0, None
            self.log_summary()
            self._on_worker_exit()
            if self.is_stopping:
                return
            self._was_ready = self.is_ready
            next_worker, self._next_worker = self._next_worker or self.create_worker(self.subscription), None
            next_worker.inherit_state(self.worker)
            self._previous_lost_count, self.worker = self.lost_count, next_worker

    def create_worker(self, subscription: SubscriptionConfig) -> Worker:
        """Return a worker for `restart`. This is the step of a reload that can fail."""
        if self._is_paused_by_api:
            subscription = subscription.model_copy(update={"paused": True})
        return self._create_worker(subscription, self.stats)

    def restart(self, subscription: SubscriptionConfig, next_worker: Worker) -> None:
        self.stop()
        self.subscription, self._next_worker, self.is_stopping = subscription, next_worker, False

    def set_paused(self, is_paused: bool) -> None:
        """Restart the worker, so that a pause requeues its prefetched messages for other replicas."""
        if is_paused != self._is_paused_by_api and not self.is_stopping:
            subscription = self.subscription
            paused_subscription = subscription.model_copy(update={"paused": is_paused or subscription.paused})
            next_worker = self._create_worker(paused_subscription, self.stats)
            self._is_paused_by_api = is_paused
            self.restart(subscription, next_worker)

    def stop(self, grace_period: float | None = None) -> None:
        self._next_worker, self.is_stopping = None, True
        self.worker.stop(
            get_drain_timeout(self.worker.subscription) if grace_period is None else grace_period
        )

    @property
    def workers(self) -> list[Worker]:
        """The current worker and, during a restart, the next one."""
        return [self.worker] if self._next_worker is None else [self.worker, self._next_worker]

    @property
    def lost_count(self) -> int:
        """The messages that the broker removed before delivery, as found by all workers so far."""
        consumer = self.worker.consumer
        return self._previous_lost_count + (
            consumer.lost_count if isinstance(consumer, SupportsLossDetection) else 0
        )

    @property
    def is_paused(self) -> bool:
        return self._is_paused_by_api or self.subscription.paused

    @property
    def has_started(self) -> bool:
        return self._was_ready or self.worker.connection.was_connected

    @property
    def is_ready(self) -> bool:
        """Whether the subscription is connected to its broker. Stays true between two workers."""
        return self.has_started and self.worker.connection.error is None

    def get_status(self) -> WorkerStatus:
        status, blocker = self.worker.get_status(), self._get_blocker()
        return status if blocker is None else replace(status, state=blocker.state, reason=blocker.reason)

    def log_summary(self) -> None:
        """Log the counts since the last summary, unless all are zero."""
        totals, now = self.stats.outcome_counts, monotonic()
        if increases := totals - self._summarized_counts:
            counts = {outcome: increases[outcome] for outcome in totals}
            self._log.info("summary", **counts, seconds=round(now - self._summarized_at, 1))
        self._summarized_counts, self._summarized_at = totals, now

    def _get_blocker(self) -> Blocker | None:
        connection = self.worker.connection
        if self.is_stopping:
            return Blocker(WorkerState.STOPPING, "waiting for the requests in flight")
        if connection.error is not None:
            return None
        if self._crash_reason is not None and not connection.is_connected:
            return Blocker(WorkerState.CRASHED, self._crash_reason)
        if self.subscription.paused:
            return Blocker(WorkerState.PAUSED, "by paused = true in the config")
        if self._is_paused_by_api:
            return Blocker(
                WorkerState.PAUSED,
                "by `shf pause` or the API, in this process, until `shf resume` or a restart",
            )
        if self.worker.is_stopping:
            return Blocker(
                WorkerState.RESTARTING, "waiting for the requests in flight under the previous config"
            )
        return None
