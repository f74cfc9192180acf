"""Limits the slots that suspect messages occupy, since each of them may hang until the timeout."""

import math

from shf.core.models import Message

IDLE_THRESHOLD = 0.2
"""Long enough for a fetch to return, if the broker has another message."""


class SuspectQuota:
    """Suspects get at most half of the slots or, where there is only one slot, half of the time.

    In addition, each success allows one trial, of the oldest skipped message. Trials get half of the time.
    """

    def __init__(self, concurrency: int) -> None:
        self._has_one_slot = concurrency == 1
        self._start_times: dict[Message, float] = {}
        self._trial: Message | None = None
        self._has_trial_credit = False
        self._next_trial_time = self._next_suspect_time = self._finished_at = -math.inf

    @property
    def is_idle(self) -> bool:
        return not self._start_times

    def is_in_flight(self, message: Message) -> bool:
        return message in self._start_times

    def get_delay(self, now: float) -> float:
        """Return the seconds for which the only slot is reserved for other messages."""
        return max(0, min(self._next_suspect_time, self._finished_at + IDLE_THRESHOLD) - now)

    def allows_suspect(self, now: float, concurrency_limit: int) -> bool:
        in_flight_count = len(self._start_times) - (self._trial is not None)
        return in_flight_count < max(1, concurrency_limit // 2) and not self.get_delay(now)

    def allows_trial(self, now: float) -> bool:
        return self._has_trial_credit and now >= self._next_trial_time

    def record_start(self, message: Message, now: float, *, is_trial: bool = False) -> None:
        self._start_times[message] = now
        if is_trial:
            self._trial, self._has_trial_credit = message, False

    def record_result(self, message: Message, now: float, *, is_success: bool) -> None:
        """`message` need not be a suspect."""
        self._finished_at = now
        started_at, is_trial = self._start_times.pop(message, None), message is self._trial
        if is_trial:
            self._trial = None
        if is_success:
            self._has_trial_credit = self._trial is None
        elif started_at is not None and (is_trial or self._has_one_slot):
            self._next_trial_time = now + (now - started_at)
            if not is_trial:
                self._next_suspect_time = self._next_trial_time
