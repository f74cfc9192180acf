"""What an origin's recent results say about whether a failure is the message's or the endpoint's."""

import math
from collections import deque
from collections.abc import Iterable

from shf.core.models import Message
from shf.delivery.classification import FAILURE_THRESHOLD

MAX_STORED_FAILURES = 1024
MIN_POISON_QUOTA = 16
POISON_QUOTA_INCREMENT = 2
MIN_RUN_DENSITY = 0.8


class OriginHistory:
    """Times are Unix seconds, and requests are numbered in the order in which they were sent.

    A message is poison if it fails before and after the endpoint accepts another. But a slow response to a
    request from before an outage is also such an acceptance, and so is one retry that gets through during
    it, and either would turn the whole backlog into poison messages. So only a new message that was sent
    after a failed request counts without limit. Other acceptances give a quota, and the messages beyond the
    quota continue to show the outage.
    """

    def __init__(self) -> None:
        self.accepted_at = -math.inf
        self.poison_quota = 0
        self._quota_used_at = -math.inf
        self.new_message_sent_at = -math.inf
        """When the last request that was accepted at a message's first try was sent."""
        self._failed_keys: dict[str, None] = {}
        """The messages that have failed in a row, poison messages aside."""
        self._failed_numbers: deque[int] = deque(maxlen=MAX_STORED_FAILURES)

    @property
    def has_failures(self) -> bool:
        return bool(self._failed_numbers or self._failed_keys)

    @property
    def is_outage(self) -> bool:
        return len(self._failed_keys) >= FAILURE_THRESHOLD

    @property
    def poison_cutoff(self) -> float:
        """A message that fails again is poison if its previous request was sent before this time."""
        return self.accepted_at if self.poison_quota else self.new_message_sent_at

    def restart_numbering(self) -> None:
        """Treat the failures so far as older than every request that will be numbered."""
        self._failed_numbers.clear()

    def count_other_failures(self, key: str) -> int:
        return len(self._failed_keys) - (key in self._failed_keys)

    def record_acceptance(self, sent_at: float, now: float, *, is_new: bool, extends_quota: bool) -> None:
        self.accepted_at = now
        if is_new and sent_at > self.new_message_sent_at:
            self.new_message_sent_at = sent_at
        if extends_quota:
            self.poison_quota = max(self.poison_quota + POISON_QUOTA_INCREMENT, MIN_POISON_QUOTA)
        elif sent_at >= self._quota_used_at:
            self.poison_quota = MIN_POISON_QUOTA

    def record_available(self, request_number: int) -> None:
        """End the run of failures, unless nearly all that was sent after `request_number` has failed."""
        later = [number for number in self._failed_numbers if number > request_number]
        if len(later) < FAILURE_THRESHOLD or len(later) < MIN_RUN_DENSITY * (max(later) - min(later) + 1):
            self._failed_keys.clear()
            self._failed_numbers.clear()

    def record_failure(self, keys: Iterable[str], request_number: int) -> None:
        self._failed_numbers.append(request_number)
        self._failed_keys |= dict.fromkeys(keys)
        if len(self._failed_keys) > 2 * MAX_STORED_FAILURES:
            self._failed_keys = dict.fromkeys(list(self._failed_keys)[-MAX_STORED_FAILURES:])

    def record_poison(self, message: Message, request_number: int, now: float) -> bool:
        """Record a failure of a poison message. Return whether it was one of the messages in a row."""
        self._failed_numbers.append(request_number)
        failures = message.failures
        was_proved = failures is not None and (
            failures.is_poison or (failures.last_sent_at or now) < self.new_message_sent_at
        )
        if not was_proved:
            self.poison_quota, self._quota_used_at = max(0, self.poison_quota - 1), now
        was_in_run = message.idempotency_key in self._failed_keys
        self._failed_keys.pop(message.idempotency_key, None)
        return was_in_run
