"""A worker's log events, and the statistics that go with them."""

import logging
from collections.abc import Hashable, Sequence
from time import monotonic
from typing import Any

import structlog

from shf.brokers.base import ConsumerInfo
from shf.brokers.errors import BrokerConnectionError, BrokerError, NonRetryableBrokerError
from shf.brokers.history import HistoryStore
from shf.config import SubscriptionConfig, redact_url
from shf.core.clock import Clock
from shf.core.logging import LogRateLimiter
from shf.core.models import DeadLetter, DeliveryResult, ErrorKind, Message
from shf.core.states import WorkerState
from shf.core.trace_context import get_trace_id
from shf.core.units import format_duration
from shf.delivery.history import HistoryRecorder
from shf.delivery.stats import MAX_TEXT_LENGTH, DeliveryStats
from shf.history.format import Outcome

REPEAT_BURST = 5
REPEAT_INTERVAL = 10.0
CONNECTION_LOG_INTERVAL = 60.0
BUFFER_FULL_LOG_INTERVAL = 300.0
DISCONNECT_WARNING_THRESHOLD = 3

_OUTAGE_STATES: dict[ErrorKind | None, WorkerState] = {
    ErrorKind.NO_TOKEN: WorkerState.NO_TOKEN,
    ErrorKind.NO_FILE_DESCRIPTOR: WorkerState.NO_FILE_DESCRIPTOR,
    ErrorKind.REPLY_NOT_STORED: WorkerState.REPLY_NOT_STORED,
    ErrorKind.REQUEST_INDEX_UNAVAILABLE: WorkerState.REQUEST_INDEX_UNAVAILABLE,
}


def get_outage_state(cause: DeliveryResult) -> WorkerState:
    """Return the name of an outage in logs and status. The endpoint is not always what has failed."""
    return _OUTAGE_STATES.get(cause.error_kind, WorkerState.ENDPOINT_DOWN)


class BrokerLogger:
    """Shared by all subscriptions of one broker, so that a lost connection logs one line."""

    def __init__(self, kind: str) -> None:
        self._log = structlog.get_logger(broker=kind)
        self._is_connected = False
        self._logged_at = -CONNECTION_LOG_INTERVAL

    def log_connected(self) -> None:
        if not self._is_connected:
            self._is_connected = True
            self._log.info("broker connected")

    def log_unreachable(self, error: BrokerError) -> None:
        if self._is_connected or monotonic() - self._logged_at >= CONNECTION_LOG_INTERVAL:
            self._is_connected, self._logged_at = False, monotonic()
            self._log.warning("broker unreachable", cause=str(error), next_try="until it responds")


class ConnectionLogger:
    def __init__(self, subscription: SubscriptionConfig, broker_logger: BrokerLogger) -> None:
        self._subscription = subscription
        self._broker_logger = broker_logger
        self._log = structlog.get_logger(subscription=subscription.name)
        self._error_limiter = LogRateLimiter(1, CONNECTION_LOG_INTERVAL)
        self._disconnect_limiter = LogRateLimiter(DISCONNECT_WARNING_THRESHOLD, CONNECTION_LOG_INTERVAL)
        self._logged_warnings: set[str] = set()
        self._is_error_logged = False

    def log_connected(self, info: ConsumerInfo, *, is_reconnect: bool) -> None:
        self._broker_logger.log_connected()
        subscription, backlog = self._subscription, info.backlog.total_count
        if not is_reconnect:
            self._log.info(
                "forwarding",
                subject=subscription.subject,
                source=info.source,
                endpoint=redact_url(subscription.endpoint) or None,
                strategy=subscription.strategy,
                rate_limit=str(subscription.rate_limit or "none"),
                place="new" if info.is_new else "existing",
                waiting=backlog,
                paused=subscription.paused or None,
            )
        elif info.is_new:
            self._log.warning("consumer recreated", source=info.source, start=info.start, waiting=backlog)
        elif self._is_error_logged:
            self._log.info("consumer reconnected", waiting=backlog)
        self._is_error_logged = False
        for warning in info.warnings:
            if warning not in self._logged_warnings:
                self._logged_warnings.add(warning)
                self._log.warning(warning)

    def log_disconnected(self, error: BrokerError, *, was_connected: bool) -> None:
        is_permanent, now = isinstance(error, NonRetryableBrokerError), monotonic()
        if isinstance(error, BrokerConnectionError):
            self._broker_logger.log_unreachable(error)
        elif was_connected and not is_permanent:
            # A single disconnect is usually a leader change in the broker.
            self._log.debug("consumer disconnected", cause=str(error))
            is_frequent = self._disconnect_limiter.try_acquire(None, now) is None
            if is_frequent and self._error_limiter.try_acquire("disconnects", now) is not None:
                self._log.warning("keeps losing its attachment", cause=str(error))
        elif self._error_limiter.try_acquire(is_permanent, now) is not None:
            self._is_error_logged = True
            self._log.log(
                logging.ERROR if is_permanent else logging.WARNING, "cannot attach", cause=str(error)
            )


class DeliveryLogger:
    def __init__(
        self,
        subscription: SubscriptionConfig,
        stats: DeliveryStats,
        clock: Clock,
        history_store: HistoryStore | None = None,
    ) -> None:
        self.history = HistoryRecorder(history_store, self._log_history_dropped) if history_store else None
        self._stats = stats
        self._clock = clock
        self._log = structlog.get_logger().bind(subscription=subscription.name)
        self._is_debug = self._log.is_enabled_for(logging.DEBUG)
        self._limiter = LogRateLimiter(REPEAT_BURST, REPEAT_INTERVAL)
        self._history_limiter = LogRateLimiter(1, CONNECTION_LOG_INTERVAL)
        self._buffer_full_limiter = LogRateLimiter(1, BUFFER_FULL_LOG_INTERVAL)

    def log_delivery(self, message: Message, result: DeliveryResult, unix_now: float) -> None:
        stats = self._stats
        stats.delivered_count += message.message_count
        if unix_now >= stats.recent.bucket_end:
            stats.recent.select_bucket(unix_now)
        stats.recent.bucket.success_count += 1
        if self.history is not None:
            self.history.record(message, "delivered", result)
        if self._is_debug:
            self._log.debug("delivered", **_get_message_fields(message), status=result.status)

    def log_filtered(self, messages: Sequence[Message]) -> None:
        self._stats.filtered_count += len(messages)
        if self.history is not None:
            self.history.record_filtered(messages)
        for message in messages if self._is_debug else ():
            self._log.debug("filtered", **_get_message_fields(message))

    def log_retry(self, message: Message, result: DeliveryResult, delay: float) -> None:
        self._stats.retry_count += message.message_count
        self._count_failure(message, result)
        self._log_failure(message, result, f"in {_format_delay(delay)}")

    def log_deferral(self, message: Message, result: DeliveryResult) -> None:
        self._count_failure(message, result)
        self._log_failure(message, result, "when the circuit breaker allows; not counted as an attempt")

    def log_split(self, batch: Message, result: DeliveryResult) -> None:
        """Log that `batch` is split. This counts as no failure of its messages."""
        self._log_failure(batch, result, "now, as two smaller batches")

    def log_discard(self, message: Message, result: DeliveryResult) -> None:
        if result.error_kind is not ErrorKind.DELETED:
            self._count_failure(message, result)
            self._log_failure(message, result, "never (fire-forget)")

    def log_dead_letter(self, dead_letter: DeadLetter) -> None:
        message, status, reason = dead_letter.message, dead_letter.status, dead_letter.reason
        self._stats.dead_letter_count += 1
        self._record_recent_failure(message, reason, dead_letter.response, "never: it is a dead letter")
        fields = {"status": status, "reason": reason}
        self._log_repeated(logging.ERROR, "dead letter", status, **_get_message_fields(message), **fields)

    def log_dead_letter_refused(self, dead_letter: DeadLetter, error: BrokerError) -> None:
        fields = _get_message_fields(dead_letter.message)
        effect = "the message stays unacked"
        self._log_repeated(
            logging.ERROR, "dead-letter store refuses", **fields, cause=str(error), effect=effect
        )

    def log_retry_after(self, result: DeliveryResult, delay: float) -> None:
        self._log_repeated(logging.WARNING, "told to wait", status=result.status, wait=_format_delay(delay))

    def log_outage_started(self, origin: str, cause: DeliveryResult) -> None:
        event, fields = get_outage_state(cause).value, _get_result_fields(cause)
        self._log_repeated(
            logging.ERROR, event, origin, origin=origin or None, **fields, effect="probing only"
        )

    def log_outage_ended(self, origin: str, cause: DeliveryResult, duration: float) -> None:
        event = (
            "endpoint back" if get_outage_state(cause) is WorkerState.ENDPOINT_DOWN else "delivering again"
        )
        self._log_repeated(logging.INFO, event, origin, origin=origin or None, after=_format_delay(duration))

    def log_reload_failed(self, message: Message, error: BrokerError) -> None:
        self._log_repeated(
            logging.WARNING, "payload not read", **_get_message_fields(message), cause=str(error)
        )

    def log_ordering_buffer_full(self, head: Message, queue_depth: int) -> None:
        if self._buffer_full_limiter.try_acquire(None, self._clock.monotonic()) is not None:
            effect = "other keys wait until this message is delivered or dead-lettered"
            self._log.warning(
                "ordering buffer full", sequence=head.sequence, behind_it=queue_depth, effect=effect
            )

    def log_shutdown_timeout(self, request_count: int) -> None:
        self._log.warning(
            "shutdown-grace expired",
            requests_cancelled=request_count,
            effect="their messages will be redelivered",
        )

    def log_acks_unconfirmed(self) -> None:
        self._log.warning("last acks not confirmed", effect="their messages may be redelivered")

    def record_failed_result(self, result: DeliveryResult) -> None:
        """Count `result` towards the state `failing`."""
        cause = f"status {result.status}" if result.error_kind is None else result.error_kind.description
        self._stats.recent.record_failure(cause, self._clock.unix_time())

    def record_failed_attempt(
        self, message: Message, result: DeliveryResult, dead_letter_reason: str = ""
    ) -> None:
        """Add the attempt to the history, if there is one."""
        if self.history is not None:
            outcome: Outcome = "dead" if dead_letter_reason else "failed"
            self.history.record(message, outcome, result, dead_letter_reason or str(result))

    def _log_history_dropped(self, count: int, cause: str) -> None:
        self._stats.dropped_history_count += count
        if self._history_limiter.try_acquire(None, self._clock.monotonic()) is not None:
            total_count = self._stats.dropped_history_count
            self._log.warning(
                "history records dropped", total=total_count, cause=cause, effect="deliveries continue"
            )

    def _count_failure(self, message: Message, result: DeliveryResult) -> None:
        self._stats.failure_count += message.message_count
        self.record_failed_result(result)

    def _log_failure(self, message: Message, result: DeliveryResult, next_try: str) -> None:
        self.record_failed_attempt(message, result)
        self._record_recent_failure(message, str(result), result.body, next_try)
        fields = _get_message_fields(message) | _get_result_fields(result)
        kind = result.status or result.error_kind
        self._log_repeated(logging.WARNING, "delivery failed", kind, **fields, next_try=next_try)

    def _record_recent_failure(self, message: Message, cause: str, response: bytes, next_try: str) -> None:
        if self._stats.metrics is not None:
            self._stats.metrics.record_failure(message, cause, response, next_try)

    def _log_repeated(self, level: int, event: str, kind: Hashable = None, /, **fields: Any) -> None:
        """Log `event`, unless too many of the same `kind` have been logged recently."""
        skipped_count = (
            0 if self._is_debug else self._limiter.try_acquire((event, kind), self._clock.monotonic())
        )
        if skipped_count is not None:
            self._log.log(level, event, **fields, similar_skipped=skipped_count or None)


def _get_message_fields(message: Message) -> dict[str, Any]:
    return {
        "sequence": message.display_id,
        "attempt": message.attempt,
        "subject": message.subject[:MAX_TEXT_LENGTH],
        "key": message.idempotency_key[:MAX_TEXT_LENGTH],
        "trace_id": message.trace_id or get_trace_id(message.headers),
    }


def _get_result_fields(result: DeliveryResult) -> dict[str, Any]:
    if result.status is None:
        return {"cause": str(result)}
    return {"status": result.status} | ({"location": result.location} if result.location else {})


def _format_delay(seconds: float) -> str:
    return format_duration(round(seconds, 2 if seconds < 10 else 0))
