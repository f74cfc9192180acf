"""One subscription's position among its replicas: standby, share of the rate, and `Retry-After`."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

import structlog

from shf.config import SubscriptionConfig
from shf.delivery.replicas.heartbeat import EndpointClaim, RetryAfterNotice, get_claim_key, hash_endpoint
from shf.delivery.replicas.membership import Membership

STANDBY_CAUSE = "an older process runs this subscription with a different endpoint"
STANDBY_ADVICE = (
    "This one starts when that has stopped or has the same endpoint. To get a copy of every message, give "
    "this subscription its own name (on RabbitMQ, its own queue); to share the messages, set queue-group"
)
# Each repetition of a notice arrives with another latency, which must not extend the deadline.
RETRY_AFTER_TOLERANCE = 0.05


class _RetryAfter(NamedTuple):
    start: float
    deadline: float
    is_local: bool
    """Whether this process received the response, as opposed to a peer."""


class Registration:
    """Does no I/O. It outlives the subscription's workers, so that a reload or a pause neither repeats
    the wait for peers nor makes the process younger. Times are monotonic seconds, except `joined_at`.
    """

    def __init__(self, subscription: SubscriptionConfig, membership: Membership, joined_at: int) -> None:
        self.key = get_claim_key(subscription)
        self.storage_id = subscription.storage_id
        self.subscription = subscription
        self._membership = membership
        self._endpoint_hash = hash_endpoint(subscription.endpoint, membership.process_id)
        peer_claims = membership.get_claims(self.key)
        self._joined_at = max([joined_at, *(claim.joined_at + 1 for claim in peer_claims.values())])
        self._known_peer_ids = set(peer_claims)
        self._origins = _get_origins(subscription)
        self._retry_afters: dict[str, _RetryAfter] = {}
        """By origin, or "" for the whole subscription. A request queue's only origin is named here too,
        because a peer or the next config may have other `allow-urls`.
        """
        self.changed = asyncio.Event()
        """Set when there is something new for the worker's `CoordinatedReplica`, which clears it."""
        self.is_connected: Callable[[], bool] = lambda: False
        self.is_announced = False
        """Whether the peers have been sent the claim, or heartbeats were found not to work."""
        self.is_joining = True
        self.is_state_loaded = False
        self.has_logged_store_error = False
        self.is_standby = False
        self.has_worker = True
        self.has_rate_slot = False
        """Whether a worker has been given its start offset since the process began to share the rate."""
        self.replica_count = 1
        self._has_conflict = False

    @property
    def claim(self) -> EndpointClaim:
        return EndpointClaim(self._endpoint_hash, self._joined_at, self.is_joining)

    @property
    def shares_rate(self) -> bool:
        subscription = self.subscription
        # An ordered subscription has one active process, which may use the whole rate.
        if subscription.rate_limit is None or subscription.ordering or subscription.paused:
            return False
        return self.has_worker and not self._has_conflict

    def get_rank(self) -> int:
        return self._membership.get_rank_and_size(self.storage_id)[0] if self.shares_rate else 0

    def set_subscription(self, subscription: SubscriptionConfig) -> None:
        """Adopt the settings of the next worker. Call `update` afterwards."""
        if subscription.endpoint != self.subscription.endpoint:
            self._endpoint_hash = hash_endpoint(subscription.endpoint, self._membership.process_id)
            self._retry_afters.clear()
        self.subscription = subscription
        self._origins = _get_origins(subscription)
        for origin in self._retry_afters.keys() - self._origins - {""}:
            del self._retry_afters[origin]

    def finish_join(self) -> None:
        """End the wait for peers."""
        self.is_announced, self.is_joining = True, False
        self.update()
        self.changed.set()

    def update(self) -> bool:
        """Apply the current membership. Return whether this process's heartbeat changes as a result."""
        announced_before = self._joined_at, self.shares_rate
        peer_claims = self._membership.get_claims(self.key)
        if self.is_joining:
            self._order_after_running_peers(peer_claims)
        self._has_conflict = any(self._conflicts_with(*item) for item in peer_claims.items())
        self._set_standby(self._has_conflict and not self.is_joining)
        replica_count = 1
        if self.shares_rate:
            _, replica_count = self._membership.get_rank_and_size(self.storage_id)
        else:
            self.has_rate_slot = False
        if replica_count != self.replica_count:
            self.replica_count = replica_count
            self.changed.set()
        return (self._joined_at, self.shares_rate) != announced_before

    def matches_endpoint(self, endpoint_hash: str, salt: str) -> bool:
        return endpoint_hash == hash_endpoint(self.subscription.endpoint, salt)

    def record_local_retry_after(self, now: float, deadline: float, origin: str = "") -> bool:
        """Record a `Retry-After` that this process received. Return whether it extends the wait."""
        if not origin and len(self._origins) == 1:
            (origin,) = self._origins
        return self._extend_retry_after(now, origin, _RetryAfter(now, deadline, is_local=True))

    def record_remote_retry_after(self, now: float, notice: RetryAfterNotice, origin: str = "") -> None:
        """Record a `Retry-After` from a peer or from the store, for at most `retry.max` from its start."""
        start = now - notice.elapsed
        deadline = min(now + notice.remaining, start + self.subscription.retry.max)
        if self._extend_retry_after(now, origin, _RetryAfter(start, deadline, is_local=False)):
            self.changed.set()

    def get_retry_after_notices(
        self, now: float, *, include_remote: bool = True
    ) -> dict[str, RetryAfterNotice]:
        """Return the unexpired waits by origin, for peers and the store."""
        return {
            origin: RetryAfterNotice(round(now - entry.start, 3), round(entry.deadline - now, 3))
            for origin, entry in self._retry_afters.items()
            if entry.deadline > now and (include_remote or entry.is_local)
        }

    def get_retry_after_deadlines(self, now: float) -> list[tuple[float, str]]:
        """Return the `deadline` and `origin` of each unexpired wait, for `RateLimiter.apply_retry_after`."""
        return [
            (entry.deadline, origin if len(self._origins) > 1 else "")
            for origin, entry in self._retry_afters.items()
            if entry.deadline > now
        ]

    def _extend_retry_after(self, now: float, origin: str, entry: _RetryAfter) -> bool:
        if entry.deadline <= now or (origin and origin not in self._origins):
            return False
        previous = self._retry_afters.get(origin)
        if previous and entry.deadline <= previous.deadline + RETRY_AFTER_TOLERANCE:
            return False
        self._retry_afters[origin] = entry
        return True

    def _order_after_running_peers(self, peer_claims: dict[str, EndpointClaim]) -> None:
        """A peer that had already joined when it was first seen is older, even if its clock is ahead."""
        for process_id, claim in peer_claims.items():
            if process_id not in self._known_peer_ids and not claim.is_joining:
                self._joined_at = max(self._joined_at, claim.joined_at + 1)
        self._known_peer_ids.update(peer_claims)

    def _conflicts_with(self, process_id: str, claim: EndpointClaim) -> bool:
        if self.subscription.has_explicit_queue_group:
            return False
        # A joining peer's `joined_at` is provisional, and no reason to stop an active worker.
        if claim.is_joining and not (self.is_joining or self._has_conflict):
            return False
        # The order is total, so two processes never put each other in standby.
        is_older = (claim.joined_at, process_id) < (self._joined_at, self._membership.process_id)
        return is_older and not self.matches_endpoint(claim.endpoint_hash, process_id)

    def _set_standby(self, is_standby: bool) -> None:
        if is_standby == self.is_standby:
            return
        self.is_standby = is_standby
        self.changed.set()
        log = structlog.get_logger(subscription=self.subscription.name)
        if is_standby:
            log.warning("standby", cause=STANDBY_CAUSE, effect=f"it takes no messages. {STANDBY_ADVICE}")
        else:
            log.info("standby ended")


def _get_origins(subscription: SubscriptionConfig) -> frozenset[str]:
    return subscription.requests.origins if subscription.requests else frozenset()
