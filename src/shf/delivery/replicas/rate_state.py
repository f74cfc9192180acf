"""Keeps a slow rate limit and a long `Retry-After` in the broker, so that they hold across restarts."""

import asyncio
import json
import math
import secrets
import time
from contextlib import suppress
from time import monotonic

import structlog

from shf.brokers.base import MIN_STORED_RATE_DURATION, RateStateStore
from shf.brokers.errors import BrokerConnectionError, BrokerError, NonRetryableBrokerError
from shf.delivery.rate_limiter import RateLimiter
from shf.delivery.replicas.heartbeat import MAX_NUMBER, RetryAfterNotice, hash_endpoint
from shf.delivery.replicas.registration import Registration

# Each write reserves this much more than one permit, so a rate causes at most about one write a second.
# A request waits for its reservation for at most half the margin, so a slow rate gets a larger one.
MIN_RESERVATION_MARGIN = 1.0
MAX_RESERVATION_MARGIN = 10.0
MARGIN_PER_INTERVAL = 0.1
STORE_TIMEOUT = 10.0
FLUSH_TIMEOUT = 1.0
CONNECTION_POLL_INTERVAL = 0.1
RETRY_DELAY = 1.0
DENIED_RETRY_DELAY = 30.0


class RateStatePersister:
    """A permit is stored before it is issued, so that no kill can come between a request and its record.

    The value is a JSON object. `time` is the Unix time of the write, and `next_permit` is seconds after
    that, or null. `retry_after` maps an origin, or "" for the whole subscription, to seconds after `time`.
    `endpoint` is the hash, with `salt`, of the subscription's `endpoint`.
    """

    def __init__(self, store: RateStateStore, limiter: RateLimiter, registration: Registration) -> None:
        self._store = store
        self._limiter = limiter
        self._registration = registration
        self._is_slow_rate = limiter.refill_duration > MIN_STORED_RATE_DURATION
        margin = limiter.emission_interval * MARGIN_PER_INTERVAL
        self._margin = min(max(margin, MIN_RESERVATION_MARGIN), MAX_RESERVATION_MARGIN)
        self._last_value: bytes | None = None
        """What was last read or written here. Any other value is from another worker."""
        self._loaded_permit_time = -math.inf
        self._reserved_permit_time = -math.inf
        self._reservation_deadline = -math.inf
        self._stored_retry_after_deadlines: dict[str, float] = {}
        self._is_store_failing = False
        self._is_dirty = False
        self._save_needed = asyncio.Event()

    def restore_rate(self) -> None:
        """Apply the stored rate to the limiter, and have it reserve its permits from now on."""
        if self._is_slow_rate:
            self._limiter.block_until(self._loaded_permit_time)
            self._limiter.reserve_permit = self._reserve_permit

    def save_retry_after(self, deadline: float, origin: str) -> None:
        is_long = deadline - monotonic() > MIN_STORED_RATE_DURATION
        stored_deadline = self._stored_retry_after_deadlines.get(origin, -math.inf)
        if is_long and deadline > stored_deadline + MIN_RESERVATION_MARGIN:
            self._stored_retry_after_deadlines[origin] = deadline
            self._request_save()

    def merge_retry_after(self, deadline: float, origin: str) -> None:
        """Save a peer's `Retry-After` if this worker has stored an unexpired one too.

        Each write replaces the whole value, so of two concurrent writes one would be lost.
        """
        if max(self._stored_retry_after_deadlines.values(), default=-math.inf) > monotonic():
            self.save_retry_after(deadline, origin)

    async def run(self) -> None:
        """Load the state unless an earlier worker has, then save it whenever needed, until cancelled."""
        if not self._registration.is_state_loaded:
            await self._load_initial_state()
        while True:
            await self._save_needed.wait()
            self._save_needed.clear()
            try:
                async with asyncio.timeout(STORE_TIMEOUT):
                    await self._load_and_save()
            except (BrokerError, TimeoutError) as error:
                self._is_store_failing = True
                self._reservation_deadline = -math.inf
                self._log_store_error(error)
                is_denied = isinstance(error, NonRetryableBrokerError)
                await asyncio.sleep(DENIED_RETRY_DELAY if is_denied else RETRY_DELAY)
                if self._has_unexpired_state():
                    self._save_needed.set()
            else:
                self._is_store_failing = False
                if not self._save_needed.is_set():
                    self._is_dirty = False
                    self._reservation_deadline = -math.inf

    async def aclose(self) -> None:
        """Call after `run` has ended. Completes a write that its cancellation interrupted."""
        self._limiter.reserve_permit = None
        if self._is_dirty and not self._is_store_failing:
            with suppress(BrokerError, TimeoutError):
                async with asyncio.timeout(FLUSH_TIMEOUT):
                    await self._save_state()

    def _reserve_permit(self, now: float, next_permit_time: float) -> bool:
        if next_permit_time > self._reserved_permit_time:
            refill_time = next_permit_time + self._limiter.refill_duration - self._limiter.emission_interval
            if refill_time < now + MIN_RESERVATION_MARGIN:
                return True
            self._reserved_permit_time = next_permit_time + self._margin
            # While an earlier write is overdue, waiting for another would only add delay.
            if not self._is_store_failing and self._reservation_deadline == -math.inf:
                self._reservation_deadline = now + self._margin / 2
            self._request_save()
        return now >= self._reservation_deadline

    def _request_save(self) -> None:
        self._is_dirty = True
        self._save_needed.set()

    def _has_unexpired_state(self) -> bool:
        refill_time = self._reserved_permit_time + self._limiter.refill_duration
        now = monotonic()
        return refill_time > now or bool(self._registration.get_retry_after_deadlines(now))

    async def _load_initial_state(self) -> None:
        registration = self._registration
        while True:
            was_connected = registration.is_connected()
            try:
                async with asyncio.timeout(STORE_TIMEOUT):
                    await self._load_state()
                break
            except (BrokerError, TimeoutError) as error:
                if was_connected and not isinstance(error, BrokerConnectionError):
                    # With a fast rate there may never be anything to store, so only a write warns.
                    if self._is_slow_rate:
                        self._log_store_error(error)
                    break
            await asyncio.sleep(CONNECTION_POLL_INTERVAL)
            while not registration.is_connected():  # noqa: ASYNC110
                await asyncio.sleep(CONNECTION_POLL_INTERVAL)
        if self._limiter.reserve_permit:  # The worker has started without waiting for this.
            self._limiter.block_until(self._loaded_permit_time)
        registration.is_state_loaded = True
        registration.changed.set()

    async def _load_and_save(self) -> None:
        # A former leader or replica may have used the rate since this worker started. Replicas that still
        # run keep to their own shares instead.
        if self._is_slow_rate and await self._load_state() and self._registration.replica_count == 1:
            self._limiter.block_until(self._loaded_permit_time)
            if self._loaded_permit_time > monotonic():
                # The permit is not issued now. Storing its reservation would delay the next worker again.
                self._reserved_permit_time = -math.inf
        await self._save_state()

    async def _load_state(self) -> bool:
        """Return whether the store has a valid value that is new to this worker."""
        value = await self._store.load()
        if value is None or value == self._last_value:
            return False
        self._last_value = value
        try:
            fields = json.loads(value)
        except ValueError, RecursionError:
            return False
        if not isinstance(fields, dict) or (written_at := _parse_seconds(fields.get("time"))) is None:
            return False
        now, age = monotonic(), max(0.0, time.time() - written_at)
        if (permit_delay := _parse_seconds(fields.get("next_permit"))) is not None:
            # The value may be from a config with a slower rate.
            permit_delay = min(permit_delay, self._limiter.emission_interval + self._margin)
            self._loaded_permit_time = max(self._loaded_permit_time, now - age + permit_delay)
        retry_afters, salt = fields.get("retry_after"), str(fields.get("salt"))
        if (
            isinstance(retry_afters, dict)
            and salt.isascii()
            and self._registration.matches_endpoint(str(fields.get("endpoint")), salt)
        ):
            for origin, seconds in retry_afters.items():
                if delay := _parse_seconds(seconds):
                    notice = RetryAfterNotice(age, delay - age)
                    self._registration.record_remote_retry_after(now, notice, origin)
        return True

    async def _save_state(self) -> None:
        now, salt = monotonic(), secrets.token_hex(8)
        permit_time = max(self._reserved_permit_time, self._loaded_permit_time)
        notices = self._registration.get_retry_after_notices(now)
        fields = {
            "time": round(time.time(), 3),
            "next_permit": round(permit_time - now, 3) if math.isfinite(permit_time) else None,
            "retry_after": {origin: notice.remaining for origin, notice in notices.items()},
            "endpoint": hash_endpoint(self._registration.subscription.endpoint, salt),
            "salt": salt,
        }
        self._last_value = json.dumps(fields).encode()
        await self._store.save(self._last_value)

    def _log_store_error(self, error: Exception) -> None:
        # The worker reports a lost connection.
        if isinstance(error, BrokerConnectionError) or self._registration.has_logged_store_error:
            return
        self._registration.has_logged_store_error = True
        structlog.get_logger(subscription=self._registration.subscription.name).warning(
            "rate state not stored",
            cause=str(error) or f"no response from the broker in {STORE_TIMEOUT:g}s",
            effect="deliveries go on, but a restart resets rate-limit and Retry-After",
        )


def _parse_seconds(value: object) -> float | None:
    return value if isinstance(value, int | float) and abs(value) < MAX_NUMBER else None
