"""The failure policy, as pure functions. docs/failures.md states it as a table."""

from dataclasses import dataclass
from enum import Enum, auto
from http import HTTPStatus

from shf.config import SubscriptionConfig
from shf.core.models import DeliveryResult, ErrorKind, FailureHistory, Message

FAILURE_THRESHOLD = 5
"""This many different messages failing in a row is an outage."""
MAX_OVERLOAD_FAILURES = 3
"""How many failures of one message may be attributed to slow start having raised the concurrency too far."""
MAX_THROTTLED_BATCH_TIME = 15.0
"""A batch that has drawn 429 for this many seconds may contain a message that causes it."""
MAX_REASON_LENGTH = 200

NOT_PROCESSED_STATUSES = frozenset({429, 502, 503})
CONNECT_ERRORS = frozenset(
    {ErrorKind.DNS, ErrorKind.REFUSED, ErrorKind.CONNECT, ErrorKind.TLS, ErrorKind.NO_FILE_DESCRIPTOR}
)
DEPENDENCY_ERRORS = frozenset(
    {ErrorKind.NO_TOKEN, ErrorKind.REPLY_NOT_STORED, ErrorKind.REQUEST_INDEX_UNAVAILABLE}
)
"""Neither the message nor the endpoint has failed."""
NON_RETRYABLE_ERRORS = frozenset({ErrorKind.INVALID_REQUEST, ErrorKind.NOT_JSON, ErrorKind.REPLY_TOO_LARGE})


class FailureKind(Enum):
    """The rows of the policy table."""

    NOT_SENT = auto()
    NOT_PROCESSED = auto()
    MAYBE_PROCESSED = auto()
    OUTAGE_STATUS = auto()
    DEAD_LETTER_STATUS = auto()
    OTHER_STATUS = auto()
    INVALID_MESSAGE = auto()


class Disposition(Enum):
    RETRY = auto()
    RESEND = auto()
    """Send it again at once, with a new OAuth2 token."""
    SPLIT = auto()
    DEAD_LETTER = auto()
    DISCARD = auto()


class EndpointSignal(Enum):
    """What a result tells the circuit breaker."""

    AVAILABLE = auto()
    RESPONDING = auto()
    """It closes an open breaker, but does not interrupt a run of failures."""
    UNAVAILABLE = auto()
    UNREACHABLE = auto()
    NONE = auto()


_SIGNALS = {
    FailureKind.NOT_SENT: EndpointSignal.UNREACHABLE,
    FailureKind.NOT_PROCESSED: EndpointSignal.UNAVAILABLE,
    FailureKind.MAYBE_PROCESSED: EndpointSignal.UNAVAILABLE,
    FailureKind.OUTAGE_STATUS: EndpointSignal.RESPONDING,
    FailureKind.DEAD_LETTER_STATUS: EndpointSignal.AVAILABLE,
    FailureKind.OTHER_STATUS: EndpointSignal.AVAILABLE,
    FailureKind.INVALID_MESSAGE: EndpointSignal.NONE,
}
_AMBIGUOUS_KINDS = {FailureKind.NOT_PROCESSED, FailureKind.MAYBE_PROCESSED, FailureKind.OUTAGE_STATUS}
"""The endpoint or the message can be the cause."""


@dataclass(frozen=True, slots=True)
class FailureContext:
    """What is known about a failed request's origin. Times are Unix seconds."""

    now: float
    sent_at: float
    accepted_at: float = 0
    """When the origin last accepted a message."""
    poison_cutoff: float = 0
    """A message is poison if its previous request, which failed too, was sent before this time."""
    is_skipped: bool = False
    """Whether the origin accepted a later message while this one was set aside, unsent."""
    other_failure_count: int = 0
    """How many other messages, poison messages aside, have failed since the origin was last available."""
    is_at_slow_start_limit: bool = False


@dataclass(frozen=True, slots=True)
class Classification:
    disposition: Disposition
    signal: EndpointSignal = EndpointSignal.NONE
    is_counted: bool = False
    """Whether it counts towards `retry.max-attempts`."""
    is_poison: bool = False
    is_provisional: bool = False
    """For a dead letter: whether the next few results may yet show that this was the start of an outage."""
    reason: str = ""
    """For a dead letter: why."""
    is_expired: bool = False
    """Whether the message is older than `retry.max-age`."""


@dataclass(frozen=True, slots=True)
class Failure:
    """An unhealthy result on its way to the settler."""

    message: Message
    result: DeliveryResult
    context: FailureContext
    classification: Classification


def classify_result(
    subscription: SubscriptionConfig, message: Message, result: DeliveryResult, context: FailureContext
) -> Classification:
    """Decide what becomes of `message` after an unhealthy `result`, and what that says of the endpoint."""
    if result.needs_token:
        return Classification(Disposition.RESEND)
    if result.error_kind is ErrorKind.DELETED or subscription.strategy == "fire-forget":
        return Classification(Disposition.DISCARD)

    kind = get_failure_kind(subscription, result)
    signal = _SIGNALS[kind] if subscription.outage else EndpointSignal.NONE
    is_expired = exceeds_max_age(subscription, message, context.now)
    if message.message_count > 1:
        is_split = is_expired or _must_split(subscription, message, result, context)
        return Classification(
            Disposition.SPLIT if is_split else Disposition.RETRY, signal, is_expired=is_expired
        )

    is_poison = kind in _AMBIGUOUS_KINDS and _is_poison(message, context)
    may_be_outage = _may_be_outage(subscription, message, result, kind, context)
    is_counted = not may_be_outage or _is_caused_by_message(message, kind, context, is_poison=is_poison)
    may_be_outage_start = may_be_outage and not is_poison
    # Sent in order, a skipped message would have failed before that acceptance. Its next failure counts.
    is_poison = is_poison or (kind in _AMBIGUOUS_KINDS and context.is_skipped)
    if is_poison and signal is not EndpointSignal.NONE:
        is_outage = context.other_failure_count >= FAILURE_THRESHOLD
        signal = EndpointSignal.NONE if is_outage else EndpointSignal.RESPONDING

    max_attempts = subscription.retry.max_attempts
    is_provisional = False
    if subscription.stores_dead_letters and _is_rejected(kind):
        reason = "rejected"
    elif is_expired:
        reason = "max-age reached"
    elif is_counted and max_attempts is not None and message.attempt >= max_attempts:
        reason, is_provisional = "max-attempts reached", may_be_outage_start
    else:
        return Classification(Disposition.RETRY, signal, is_counted, is_poison)
    return Classification(
        Disposition.DEAD_LETTER,
        signal,
        is_counted,
        is_poison,
        is_provisional,
        f"{reason}: {result}",
        is_expired,
    )


def get_failure_kind(subscription: SubscriptionConfig, result: DeliveryResult) -> FailureKind:
    status = result.status
    if status is None:
        if result.error_kind in NON_RETRYABLE_ERRORS:
            return FailureKind.INVALID_MESSAGE
        if result.error_kind is ErrorKind.UNHEALTHY_RESPONSE:
            return FailureKind.OTHER_STATUS
        return FailureKind.NOT_SENT if is_message_independent(result) else FailureKind.MAYBE_PROCESSED
    if status in subscription.dead_letter.on_status:
        return FailureKind.DEAD_LETTER_STATUS
    if subscription.outage is None or status not in subscription.outage.on_status:
        return FailureKind.OTHER_STATUS
    if status in NOT_PROCESSED_STATUSES:
        return FailureKind.NOT_PROCESSED
    return FailureKind.MAYBE_PROCESSED if status == HTTPStatus.GATEWAY_TIMEOUT else FailureKind.OUTAGE_STATUS


def is_message_independent(result: DeliveryResult) -> bool:
    """Return whether any other message would have had the same result."""
    return result.error_kind in CONNECT_ERRORS or result.error_kind in DEPENDENCY_ERRORS


def is_suspect(message: Message) -> bool:
    """Return whether `message` will probably fail again, or may occupy its slot for the whole timeout."""
    failures = message.failures
    return failures is not None and (
        failures.is_poison or failures.status in (None, HTTPStatus.GATEWAY_TIMEOUT)
    )


def extend_history(message: Message, failure: Failure) -> FailureHistory:
    """Return the history of `message`, which is the failed message or one of its batch, after `failure`."""
    result, context, classification = failure.result, failure.context, failure.classification
    # A retry that was stored without a history has failed once for each attempt.
    previous = message.failures or FailureHistory(message.attempt - 1, context.now, None, False, None, "")
    return FailureHistory(
        count=previous.count + (classification.disposition is not Disposition.SPLIT),
        first_failed_at=previous.first_failed_at,
        last_sent_at=previous.last_sent_at if is_message_independent(result) else context.sent_at,
        is_poison=previous.is_poison or classification.is_poison,
        status=result.status,
        reason=str(result)[:MAX_REASON_LENGTH],
    )


def _is_rejected(kind: FailureKind) -> bool:
    return kind in (FailureKind.DEAD_LETTER_STATUS, FailureKind.INVALID_MESSAGE)


def _may_be_outage(
    subscription: SubscriptionConfig,
    message: Message,
    result: DeliveryResult,
    kind: FailureKind,
    context: FailureContext,
) -> bool:
    """Return whether an outage can keep this failure from counting."""
    if subscription.outage is None:
        return result.error_kind in DEPENDENCY_ERRORS
    if kind is FailureKind.NOT_SENT:
        return True
    return kind in _AMBIGUOUS_KINDS and not _exceeds_max_wait(subscription, message, context.now)


def _is_caused_by_message(
    message: Message, kind: FailureKind, context: FailureContext, *, is_poison: bool
) -> bool:
    # A poison message is not one of the messages that have failed in a row.
    if kind is FailureKind.NOT_SENT or context.other_failure_count + (not is_poison) >= FAILURE_THRESHOLD:
        return False
    uncounted_failure_count = message.failures.count - (message.attempt - 1) if message.failures else 0
    may_be_overload = context.is_at_slow_start_limit and kind is not FailureKind.OUTAGE_STATUS
    if may_be_overload and uncounted_failure_count < MAX_OVERLOAD_FAILURES:
        return False
    return kind is not FailureKind.NOT_PROCESSED or is_poison or context.accepted_at > context.sent_at


def _is_poison(message: Message, context: FailureContext) -> bool:
    """Return whether the endpoint has accepted another message between two requests that failed."""
    if (failures := message.failures) is None or failures.last_sent_at is None:
        return False
    return failures.is_poison or context.poison_cutoff > failures.last_sent_at


def _must_split(
    subscription: SubscriptionConfig, batch: Message, result: DeliveryResult, context: FailureContext
) -> bool:
    """Only a message that fails alone is counted. A batch stays whole if more requests could not help."""
    if subscription.outage is None:
        return True
    if is_message_independent(result):
        return False
    is_throttled = result.status == HTTPStatus.TOO_MANY_REQUESTS
    if is_throttled and get_failure_kind(subscription, result) is FailureKind.NOT_PROCESSED:
        is_persistent = _get_failing_time(batch, context.now) >= MAX_THROTTLED_BATCH_TIME
        return (
            is_persistent or _is_poison(batch, context) or _exceeds_max_wait(subscription, batch, context.now)
        )
    return True


def _get_failing_time(message: Message, now: float) -> float:
    return now - message.failures.first_failed_at if message.failures else 0


def _exceeds_max_wait(subscription: SubscriptionConfig, message: Message, now: float) -> bool:
    max_wait = subscription.outage.max_wait if subscription.outage else None
    return max_wait is not None and _get_failing_time(message, now) >= max_wait


def exceeds_max_age(subscription: SubscriptionConfig, message: Message, now: float) -> bool:
    if (max_age := subscription.retry.max_age) is None:
        return False
    if message.timestamp is not None:
        return now - message.timestamp / 1e9 >= max_age
    # RabbitMQ has a publication time only if the publisher set one.
    return _get_failing_time(message, now) >= max_age
