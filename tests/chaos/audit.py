"""Classifies every published message individually, so that a duplicate cannot mask a loss."""

import collections
import itertools
from dataclasses import dataclass

MAX_ATTEMPTS = 4
DEAD_LETTER_STATUS = 422
CONCURRENCY = 64
# A message is in flight until its ack reaches the broker, through a proxy that shares a busy interpreter.
MAX_ACK_DELAY = 0.5


@dataclass(frozen=True)
class DeliveryAudit:
    published_count: int
    delivered_count: int  # got a 2xx response at least once
    dead_letter_count: int  # never delivered, and in the dead-letter store
    pending_count: int  # neither, and still in the broker after the last fault
    lost_count: int
    duplicate_count: int  # 2xx responses after a message's first
    duplicate_dead_letter_count: int  # dead letters after a message's first, or of a delivered message
    changed_key_count: int  # messages that were sent with more than one Idempotency-Key
    corrupt_count: int  # received bodies that were never published
    unjustified_dead_letter_count: int  # with neither DEAD_LETTER_STATUS nor MAX_ATTEMPTS failed requests
    max_crash_duplicate_count: int  # the most duplicates that one kill of shf caused
    stale_crash_duplicate_count: int  # duplicates of requests that ended over MAX_ACK_DELAY before a kill

    @classmethod
    def from_results(
        cls, published, *, delivered, dead, pending, requests, crash_periods=(), endpoint_restart_count=0
    ):
        """Build the audit. `published`, `delivered`, `dead` and `pending` are lists of bodies.

        Each of `crash_periods` lasts from the end of another fault until shf was killed.
        """
        published = set(published)
        requests_by_body = collections.defaultdict(list)
        for request in requests:
            requests_by_body[request.body].append(request)
        repeated = [group for group in requests_by_body.values() if len(group) > 1]
        crash_ages = [_list_crash_duplicate_ages(repeated, *period) for period in crash_periods]
        only_dead = set(dead) - set(delivered)
        only_pending = set(pending) - set(dead) - set(delivered)
        return cls(
            published_count=len(published),
            delivered_count=len(set(delivered)),
            dead_letter_count=len(only_dead),
            pending_count=len(only_pending),
            lost_count=len(published.difference(delivered, dead, pending)),
            duplicate_count=len(delivered) - len(set(delivered)),
            duplicate_dead_letter_count=len(dead) - len(only_dead),
            changed_key_count=sum(
                len({request.idempotency_key for request in group}) > 1 for group in repeated
            ),
            corrupt_count=len(requests_by_body.keys() - published),
            unjustified_dead_letter_count=_count_unjustified(
                [requests_by_body[body] for body in set(dead)], endpoint_restart_count * CONCURRENCY
            ),
            max_crash_duplicate_count=max(map(len, crash_ages), default=0),
            stale_crash_duplicate_count=sum(age > MAX_ACK_DELAY for ages in crash_ages for age in ages),
        )

    def get_violations(self):
        invariants = {
            "no message is lost": self.lost_count == 0,
            "idempotency keys are stable": self.changed_key_count == 0,
            "payloads arrive unchanged": self.corrupt_count == 0,
            "every dead letter follows the policy": self.unjustified_dead_letter_count == 0,
            "a crash repeats only what was in flight": self.stale_crash_duplicate_count == 0,
        }
        return [invariant for invariant, holds in invariants.items() if not holds]


def _list_crash_duplicate_ages(request_groups, start_time, crash_time):
    """Return, for each success that was repeated after the crash, how long before the crash it was."""
    return [
        crash_time - earlier.received_at
        for requests in request_groups
        for earlier, later in itertools.pairwise(requests)
        if earlier.status == 200 and start_time < earlier.received_at < crash_time < later.received_at
    ]


def _count_unjustified(dead_letter_requests, max_unrecorded_count):
    """Allow `max_unrecorded_count` dead letters to lack one failed request, which the endpoint never read."""
    shortfalls = collections.Counter(map(_count_missing_failures, dead_letter_requests))
    return shortfalls.total() - shortfalls[0] - min(shortfalls[1], max_unrecorded_count)


def _count_missing_failures(requests):
    failures = [request for request in requests if request.status != 200]
    if any(request.status == DEAD_LETTER_STATUS for request in failures):
        return 0
    last_attempt = max((request.attempt for request in failures), default=0)
    return max(0, MAX_ATTEMPTS - min(len(failures), last_attempt))
