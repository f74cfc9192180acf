"""The `Replica` of a worker whose subscription other processes may run too."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from shf.brokers.base import RateStateStore
from shf.config import SubscriptionConfig
from shf.core.concurrency import race
from shf.core.states import Blocker, WorkerState
from shf.delivery.rate_limiter import RateLimiter
from shf.delivery.replicas.coordinator import ReplicaCoordinator
from shf.delivery.replicas.rate_state import RateStatePersister
from shf.delivery.replicas.registration import STANDBY_ADVICE, STANDBY_CAUSE, Registration
from shf.retries.commands import CommandHandler

# After this, a connected worker starts without the stored state, which is applied when it arrives.
STATE_LOAD_TIMEOUT = 2.0


class CoordinatedReplica:
    """Applies the subscription's `Registration` to one worker's rate limiter. Only `run` has side effects."""

    def __init__(
        self,
        subscription: SubscriptionConfig,
        limiter: RateLimiter,
        coordinator: ReplicaCoordinator,
        store: RateStateStore,
    ) -> None:
        self._subscription = subscription
        self._limiter = limiter
        self._coordinator = coordinator
        self._store = store
        self._registration: Registration | None = None
        self._persister: RateStatePersister | None = None
        self._activated = asyncio.Event()

    async def run(self, is_connected: Callable[[], bool], on_command: CommandHandler) -> None:
        """Return only if the worker was active and must now enter standby."""
        registration = self._registration = self._coordinator.register(self._subscription, is_connected)
        persister = self._persister = RateStatePersister(self._store, self._limiter, registration)
        self._coordinator.command_handlers[self._subscription.storage_id] = on_command
        try:
            # Until then the broker may be unreachable, and the state could be outdated when it is needed.
            await _wait_until(registration, lambda: registration.is_announced)
            await race([persister.run(), self._apply_registration(registration, persister)])
        finally:
            self._coordinator.command_handlers.pop(self._subscription.storage_id, None)
            self._coordinator.unregister(registration)
            await persister.aclose()

    async def wait_until_active(self) -> None:
        await self._activated.wait()

    def announce_retry_after(self, deadline: float, origin: str = "") -> None:
        if self._registration and self._persister:
            self._coordinator.announce_retry_after(self._registration, deadline, origin)
            self._persister.save_retry_after(deadline, origin)

    def get_blocker(self) -> Blocker | None:
        if self._registration and self._registration.is_standby:
            return Blocker(WorkerState.STANDBY, f"{STANDBY_CAUSE}. {STANDBY_ADVICE}")
        return None

    async def _apply_registration(self, registration: Registration, persister: RateStatePersister) -> None:
        await _wait_for_stored_state(registration)
        await _wait_until(registration, lambda: not (registration.is_joining or registration.is_standby))
        self._limiter.set_replica_count(registration.replica_count)
        persister.restore_rate()
        if registration.shares_rate and not registration.has_rate_slot:
            registration.has_rate_slot = True
            self._limiter.stagger_start(monotonic(), registration.get_rank())
        self._activated.set()
        while not registration.is_standby:
            self._limiter.set_replica_count(registration.replica_count)
            for deadline, origin in registration.get_retry_after_deadlines(monotonic()):
                self._limiter.apply_retry_after(deadline, origin)
                persister.merge_retry_after(deadline, origin)
            registration.changed.clear()
            await registration.changed.wait()


async def _wait_for_stored_state(registration: Registration) -> None:
    while not registration.is_state_loaded:
        was_connected = registration.is_connected()
        with suppress(TimeoutError):
            async with asyncio.timeout(STATE_LOAD_TIMEOUT):
                await _wait_until(registration, lambda: registration.is_state_loaded)
        if was_connected:
            return


async def _wait_until(registration: Registration, condition: Callable[[], bool]) -> None:
    while not condition():
        registration.changed.clear()
        await registration.changed.wait()
