"""Exchanges heartbeats with the other processes on one broker, and keeps the registrations up to date."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from time import monotonic

import structlog

from shf.brokers.base import Broker
from shf.brokers.errors import BrokerConnectionError, BrokerError, NonRetryableBrokerError
from shf.config import SubscriptionConfig
from shf.core.concurrency import race, wait_for_event
from shf.delivery.replicas.heartbeat import (
    Heartbeat,
    RetryAfterNotice,
    decode_heartbeat,
    encode_heartbeat,
    get_claim_key,
)
from shf.delivery.replicas.membership import HEARTBEAT_INTERVAL, MAX_MISSED_HEARTBEATS, Membership
from shf.delivery.replicas.registration import Registration
from shf.retries.commands import CommandHandler, RetryCommand, RetryResponse, decode_message, encode_message

# The time that peers get to respond to a new process, and to reduce their rate for it.
JOIN_DELAY = 0.3
JOIN_TIMEOUT_HEARTBEATS = 2
# Changes within this time share one heartbeat.
MIN_HEARTBEAT_SPACING = 0.02
# A subscription keeps its share of the rate for this long between two workers.
WORKER_GAP_TIMEOUT = 1.0
LEAVE_TIMEOUT = 0.25
RETRY_DELAY = 0.25
DENIED_RETRY_DELAY = 30.0
LOCAL_LIMIT_EFFECT = "replicas share neither rate-limit nor Retry-After, and do not compare their endpoints"


class ReplicaCoordinator:
    """One heartbeat covers all of a broker's subscriptions, so a message costs no round trip."""

    def __init__(self, broker_kind: str, broker: Broker) -> None:
        self._broker = broker
        self._log = structlog.get_logger(broker=broker_kind)
        self._membership = Membership(secrets.token_hex(8))
        self._registrations: dict[str, Registration] = {}
        self._configured_keys: set[str] = set()
        # With these three, a heartbeat does no work for a subscription to which nothing is happening.
        self._unannounced: dict[Registration, int] = {}
        """With the number of heartbeat intervals for which each has been connected."""
        self._unregistered_at: dict[Registration, float] = {}
        self._in_retry_after: set[Registration] = set()
        self._cached_heartbeat: tuple[Heartbeat, bytes] | None = None
        self._final_notice_payload: bytes | None = None
        self._heartbeat_needed = asyncio.Event()
        self._registration_added = asyncio.Event()
        self._leave_confirmed = asyncio.Event()
        self._is_response_due = False
        self._has_warned = False
        self._outgoing: asyncio.Queue[bytes] = asyncio.Queue()
        self.command_handlers: dict[str, CommandHandler] = {}
        """By storage ID. `shf retries` sends its commands on the heartbeats' channel."""

    def reconfigure(self, subscriptions: Iterable[SubscriptionConfig]) -> None:
        """Set the subscriptions whose registrations are kept while they have no worker."""
        self._configured_keys = set(map(get_claim_key, subscriptions))

    def register(self, subscription: SubscriptionConfig, is_connected: Callable[[], bool]) -> Registration:
        """Return the registration for a worker that starts. A subscription has one worker at a time."""
        registration = self._registrations.get(get_claim_key(subscription))
        if registration is None:
            registration = Registration(subscription, self._membership, time.time_ns() // 1_000_000)
            self._registrations[registration.key] = registration
            self._unannounced[registration] = 0
            self._registration_added.set()
        self._unregistered_at.pop(registration, None)
        registration.set_subscription(subscription)
        registration.is_connected, registration.has_worker = is_connected, True
        registration.update()
        self._announce_change()
        return registration

    def unregister(self, registration: Registration) -> None:
        registration.is_connected = lambda: False
        self._unregistered_at[registration] = monotonic()

    def announce_retry_after(self, registration: Registration, deadline: float, origin: str) -> None:
        if registration.record_local_retry_after(monotonic(), deadline, origin):
            self._in_retry_after.add(registration)
            self._heartbeat_needed.set()

    async def run(self) -> None:
        """Exchange heartbeats until cancelled."""
        await self._registration_added.wait()
        while True:
            outgoing = self._outgoing = asyncio.Queue()
            try:
                exchange = self._broker.exchange_heartbeats(outgoing, self._receive_heartbeat)
                await race([exchange, self._run_heartbeat_loop(outgoing)])
            except BrokerConnectionError:
                pass
            except BrokerError as error:
                # Unless a subscription is connected, the error is not specific to heartbeats. Shares stay.
                if any(registration.is_connected() for registration in self._registrations.values()):
                    await self._fall_back_to_local_limit(error)
            except Exception as error:
                self._log.exception("heartbeats failed")
                await self._fall_back_to_local_limit(NonRetryableBrokerError(f"a bug in shf: {error!r}"))
            await asyncio.sleep(RETRY_DELAY)

    async def announce_shutdown(self) -> None:
        """Tell the peers that this process has stopped, so that they need not wait for it to expire."""
        if self._in_retry_after:
            # A `Retry-After` received since the last heartbeat would otherwise never reach the peers.
            self._final_notice_payload = self._build_heartbeat(monotonic(), is_response=False)
        self._registrations.clear()
        self._unregistered_at.clear()
        self._in_retry_after.clear()
        if self._membership.has_peers:
            self._leave_confirmed.clear()
            self._announce_change()
            await wait_for_event(LEAVE_TIMEOUT, self._leave_confirmed)

    async def _fall_back_to_local_limit(self, error: BrokerError) -> None:
        self._finish_joins(list(self._unannounced))
        if isinstance(error, NonRetryableBrokerError):
            if not self._has_warned:
                self._has_warned = True
                self._log.warning("rate limits are per process", cause=str(error), effect=LOCAL_LIMIT_EFFECT)
            self._registration_added.clear()
            await wait_for_event(DENIED_RETRY_DELAY, self._registration_added)

    # Sending

    async def _run_heartbeat_loop(self, outgoing: asyncio.Queue[bytes]) -> None:
        next_heartbeat_time = monotonic()
        while True:
            now = monotonic()
            # A timer can fire slightly early.
            is_scheduled = now >= next_heartbeat_time - MIN_HEARTBEAT_SPACING
            if is_scheduled:
                next_heartbeat_time = now + HEARTBEAT_INTERVAL
                self._expire_unregistered(now)
                self._expire_joins()
            self._heartbeat_needed.clear()
            if self._final_notice_payload:
                outgoing.put_nowait(self._final_notice_payload)
                self._final_notice_payload = None
            if outgoing.qsize() < MAX_MISSED_HEARTBEATS:
                is_response, self._is_response_due = self._is_response_due, False
                if is_response:
                    outgoing.put_nowait(self._build_heartbeat(now, is_response=True))
                # Only the echo of a regular heartbeat counts towards a peer's expiry, or ends a join.
                if not is_response or is_scheduled or self._unannounced:
                    outgoing.put_nowait(self._build_heartbeat(now, is_response=False))
            if await wait_for_event(next_heartbeat_time - now, self._heartbeat_needed):
                await asyncio.sleep(now + MIN_HEARTBEAT_SPACING - monotonic())

    def _build_heartbeat(self, now: float, *, is_response: bool) -> bytes:
        if self._cached_heartbeat is None:
            registrations = self._registrations.values()
            heartbeat = Heartbeat(
                self._membership.process_id,
                frozenset(entry.storage_id for entry in registrations if entry.shares_rate),
                claims={entry.key: entry.claim for entry in registrations},
            )
            self._cached_heartbeat = heartbeat, encode_heartbeat(heartbeat)
        heartbeat, payload = self._cached_heartbeat
        notices = self._get_retry_after_notices(now, include_remote=is_response)
        if is_response or notices:
            return encode_heartbeat(replace(heartbeat, is_response=is_response, retry_afters=notices))
        return payload

    def _get_retry_after_notices(
        self, now: float, *, include_remote: bool
    ) -> dict[str, dict[str, RetryAfterNotice]]:
        """Only responses repeat a peer's notice, because each relay extends it by the latency."""
        notices = {}
        for registration in list(self._in_retry_after):
            if by_origin := registration.get_retry_after_notices(now, include_remote=include_remote):
                notices[registration.key] = by_origin
            elif not registration.get_retry_after_deadlines(now):
                self._in_retry_after.remove(registration)
        return notices

    def _announce_change(self) -> None:
        self._cached_heartbeat = None
        self._heartbeat_needed.set()

    def _expire_unregistered(self, now: float) -> None:
        for registration, unregistered_at in list(self._unregistered_at.items()):
            if registration.key not in self._configured_keys:
                del self._registrations[registration.key], self._unregistered_at[registration]
                self._unannounced.pop(registration, None)
                self._announce_change()
            elif registration.has_worker and now - unregistered_at > WORKER_GAP_TIMEOUT:
                registration.has_worker = False
                registration.update()
                self._announce_change()

    def _expire_joins(self) -> None:
        """A broker that takes no publishes, as when it is full, most needs its messages consumed."""
        for registration in self._unannounced:
            self._unannounced[registration] += registration.is_connected()
        counts = self._unannounced.items()
        self._finish_joins([entry for entry, count in counts if count > JOIN_TIMEOUT_HEARTBEATS])

    def _finish_joins(self, registrations: list[Registration]) -> None:
        for registration in registrations:
            self._unannounced.pop(registration, None)
            registration.finish_join()
            self._announce_change()

    # Receiving

    def _receive_heartbeat(self, payload: bytes) -> None:
        if (heartbeat := decode_heartbeat(payload)) is None:
            if isinstance(command := decode_message(payload), RetryCommand):
                self._receive_command(command)
            return
        if heartbeat.process_id == self._membership.process_id:
            self._receive_echo(heartbeat)
            return
        if self._membership.record_heartbeat(heartbeat):
            self._update_registrations()
            if not heartbeat.is_response:
                self._is_response_due = True
                self._heartbeat_needed.set()
        for key, notices in heartbeat.retry_afters.items():
            registration, claim = self._registrations.get(key), heartbeat.claims.get(key)
            if (
                registration
                and claim
                and registration.matches_endpoint(claim.endpoint_hash, heartbeat.process_id)
            ):
                for origin, notice in notices.items():
                    registration.record_remote_retry_after(monotonic(), notice, origin)
                self._in_retry_after.add(registration)

    def _receive_command(self, command: RetryCommand) -> None:
        def respond(held_ids: list[str], settled_ids: list[str] | None) -> None:
            response = RetryResponse(command.command_id, self._membership.process_id, held_ids, settled_ids)
            self._outgoing.put_nowait(encode_message(response))

        if handle_command := self.command_handlers.get(command.storage_id):
            handle_command(command, respond)

    def _receive_echo(self, heartbeat: Heartbeat) -> None:
        if not heartbeat.claims:
            self._leave_confirmed.set()
        if heartbeat.is_response:
            return
        if self._membership.record_echo(monotonic()):
            self._update_registrations()
        # This process's own heartbeat has come back, so its peers have received it too.
        if announced := [entry for entry in self._unannounced if entry.key in heartbeat.claims]:
            for registration in announced:
                del self._unannounced[registration]
                registration.is_announced = True
                registration.changed.set()
            asyncio.get_running_loop().call_later(JOIN_DELAY, self._finish_joins, announced)

    def _update_registrations(self) -> None:
        for registration in self._registrations.values():
            if registration.update():
                self._announce_change()
