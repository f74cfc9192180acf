"""Combines the broker's statistics and the daemon's runtime status into a subscription's status."""

import time
from collections.abc import AsyncIterator, Mapping, Sequence
from itertools import batched
from typing import Any, TypedDict

from shf.brokers.base import Backlog, Broker, BrokerStats
from shf.brokers.errors import BrokerConnectionError, BrokerError
from shf.config import SubscriptionConfig
from shf.core.concurrency import gather_or_cancel
from shf.core.encoding import escape_unprintable
from shf.core.states import Blocker, WorkerState
lazy from shf.admin.runtime import SubscriptionRuntime  # `shf status` does not need the delivery core.

STATS_BATCH_SIZE = 8
MAX_REASON_LENGTH = 2500
# The state stays `running` for this many seconds after a delivery, so that it does not flap between messages.
RUNNING_STATE_TTL = 2.0
_RUNTIME_FIELDS_IN_ROW = "in_flight", "paused", "delivered", "failed", "died"


class RuntimeStatus(TypedDict):
    """The part of a subscription's status that only the daemon knows. `/api/activity` serves these keys."""

    state: str | None
    reason: str | None
    paused: bool
    in_flight: int
    held: int
    delivering: bool
    delivered: int
    failed: int
    died: int
    last_failure: str | None


def get_backlog(stats: BrokerStats, held_count: int) -> Backlog:
    """Return the backlog, including the `held_count` messages of this daemon if `stats` omits them."""
    return stats.backlog + Backlog(0, held_count) if stats.excludes_unacked else stats.backlog


def get_oldest_age(stats: BrokerStats) -> float | None:
    """Return the age of the oldest unfinished message in seconds, or None if it is unknown."""
    timestamp = stats.oldest_timestamp
    return None if timestamp is None else round(max(0.0, time.time() - timestamp / 1e9), 3)


def get_runtime_status(supervisor: SubscriptionRuntime) -> RuntimeStatus:
    status, stats, metrics = supervisor.get_status(), supervisor.stats, supervisor.stats.metrics
    assert metrics is not None
    # Only the broker's statistics can distinguish the healthy states from `waiting`.
    is_healthy = status.state.severity == "good"
    return RuntimeStatus(
        state=None if is_healthy else status.state,
        reason=None if is_healthy else status.reason,
        paused=supervisor.is_paused,
        in_flight=metrics.in_flight_message_count,
        held=status.pending_count + metrics.in_flight_message_count,
        delivering=time.monotonic() - metrics.delivered_at < RUNNING_STATE_TTL,
        delivered=stats.delivered_count,
        failed=stats.failure_count,
        died=stats.dead_letter_count,
        last_failure=metrics.recent_failures[-1].cause if metrics.recent_failures else None,
    )


async def fetch_broker_stats(
    brokers: Mapping[str, Broker], subscriptions: Sequence[SubscriptionConfig]
) -> AsyncIterator[tuple[SubscriptionConfig, BrokerStats | BrokerError]]:
    """Yield each subscription with its statistics or an error, fetching STATS_BATCH_SIZE concurrently.

    After a connection error, that broker's remaining subscriptions get the same error without a request.
    """
    connection_errors: dict[str, BrokerError] = {}

    async def fetch_stats(subscription: SubscriptionConfig) -> BrokerStats | BrokerError:
        kind = subscription.broker
        try:
            return connection_errors.get(kind) or await brokers[kind].get_stats(subscription)
        except BrokerError as error:
            if isinstance(error, BrokerConnectionError):
                connection_errors[kind] = error
            return error

    for batch in batched(subscriptions, STATS_BATCH_SIZE, strict=False):
        results = await gather_or_cancel(map(fetch_stats, batch))
        for subscription, result in zip(batch, results, strict=True):
            yield subscription, result


def build_status_row(
    name: str, stats_or_error: BrokerStats | BrokerError | None, runtime_status: RuntimeStatus | None
) -> dict[str, Any]:
    """Return the object that `shf status --json` and `/api/status` output. Unknown values are None."""
    stats = stats_or_error if isinstance(stats_or_error, BrokerStats) else None
    held_count = runtime_status["held"] if runtime_status else 0
    backlog = stats and get_backlog(stats, held_count)
    waiting_count = max(0, backlog.unacked_count - held_count) if backlog and runtime_status else None
    blocker = _resolve_state(stats_or_error, runtime_status, waiting_count)
    return {
        "name": name,
        "state": blocker.state,
        "severity": blocker.state.severity,
        "reason": escape_unprintable(blocker.reason[:MAX_REASON_LENGTH]),
        "backlog": backlog and backlog.total_count,
        "unacked": backlog and backlog.unacked_count,
        "waiting": waiting_count,
        "dead": stats and stats.dead_letter_count,
        "oldest_seconds": stats and get_oldest_age(stats),
        "source": stats and stats.source,
        "consumer": stats and stats.consumer_name,
    } | {key: runtime_status and runtime_status.get(key) for key in _RUNTIME_FIELDS_IN_ROW}


def _resolve_state(
    stats_or_error: BrokerStats | BrokerError | None,
    runtime_status: RuntimeStatus | None,
    waiting_count: int | None,
) -> Blocker:
    if runtime_status is not None and (state := runtime_status["state"]):
        reason = runtime_status["reason"]
        if state in WorkerState:
            return Blocker(WorkerState(state), reason or "")
        return Blocker(WorkerState.UNKNOWN, f"the daemon runs another release and reports {state}: {reason}")
    if isinstance(stats_or_error, BrokerConnectionError):
        return Blocker(WorkerState.BROKER_UNREACHABLE, str(stats_or_error))
    if isinstance(stats_or_error, BrokerError):
        return Blocker(WorkerState.BROKER_ERROR, str(stats_or_error))
    if stats_or_error is not None and stats_or_error.blocker is not None:
        return stats_or_error.blocker
    if runtime_status is None:
        return Blocker(WorkerState.UNKNOWN, "")
    if stats_or_error is None or runtime_status["held"] or runtime_status["delivering"]:
        return Blocker(WorkerState.RUNNING, "")
    backlog = stats_or_error.backlog
    if waiting_count and not backlog.ready_count:
        last_failure = runtime_status["last_failure"]
        suffix = f"; last failure: {last_failure}" if last_failure else ""
        return Blocker(WorkerState.WAITING, f"for a retry, or for another process{suffix}")
    return Blocker(WorkerState.RUNNING if backlog.total_count else WorkerState.IDLE, "")
