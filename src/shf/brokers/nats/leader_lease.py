"""The leader lease of an ordered subscription: one message, replaced by compare-and-set.

A full store rejects that message, and only the leader's acks can free space. The claim then moves to the
stream's description, which needs no storage but has no compare-and-set. Timing replaces it:

- A new claimant waits one lease, and leads only if nothing has overwritten its claim meanwhile.
- A renewal counts only if it is confirmed before the previous claim expires.
"""

import json
import math
import secrets
from dataclasses import dataclass
from time import monotonic

from shf.brokers.errors import BrokerError
from shf.brokers.nats.api import ApiError, JetStreamApi
from shf.brokers.nats.codec import Json, encode_expected_revision
from shf.brokers.nats.internal_streams import SingleValueStream, StreamKind
from shf.config import SubscriptionConfig

_MESSAGE_TOO_LARGE_CODE = 10054


@dataclass(frozen=True, slots=True)
class _LeaseState:
    revision: int
    """The sequence of the lease message, or 0."""
    message_claim: Json
    fallback_claim: Json
    """The claim in the description, or empty."""
    stream_config: Json

    @property
    def uses_fallback(self) -> bool:
        """A newer lease message supersedes the fallback claim."""
        return self.fallback_claim.get("revision") == self.revision

    @property
    def claim(self) -> Json:
        return self.fallback_claim if self.uses_fallback else self.message_claim


class LeaderLease:
    """No clocks are compared: a claim has expired once this process has seen it unchanged for its lease."""

    def __init__(self, subscription: SubscriptionConfig) -> None:
        self._stream = SingleValueStream(StreamKind.LEADER_LEASE, subscription.storage_id)
        self._holder_id = secrets.token_hex(8)
        self._lease = subscription.lease
        self._claim = {"holder": self._holder_id, "lease": self._lease}
        self._is_leader = False
        self._observed_claim: tuple[int, Json] = 0, {}
        self._observed_at = 0.0
        self._claim_expires_at = -math.inf
        """No other process considers this one's claim expired before then."""

    async def ensure_stream(self, api: JetStreamApi, replica_count: int) -> None:
        if await self._stream.get_info(api) is None:
            await self._stream.create(api, replica_count)

    async def acquire(self, api: JetStreamApi) -> bool:
        """Acquire or renew the lease, and return whether this process is the leader."""
        started_at = monotonic()
        state = await self._read_state(api)
        if monotonic() - started_at >= self._lease:
            # A fallback claimant may have become the leader since, without changing the revision.
            raise BrokerError(f"reading {self._stream.name} took longer than the lease of {self._lease:g}s")
        if (state.revision, state.claim) != self._observed_claim:
            self._observed_claim, self._observed_at = (state.revision, state.claim), monotonic()
        claim_age = max(0, started_at - self._observed_at)
        is_holder = state.claim.get("holder") == self._holder_id
        can_renew = (
            is_holder
            and monotonic() < self._claim_expires_at
            and (self._is_leader or (state.uses_fallback and claim_age >= self._lease))
        )
        is_expired = claim_age >= state.claim.get("lease", 0)
        if can_renew or (is_holder and not state.uses_fallback) or (is_expired and not self._is_leader):
            self._is_leader = await self._write_claim(api, state, started_at, can_renew=can_renew)
        else:
            self._is_leader = False
            if not state.uses_fallback:
                await self._clear_fallback(api, state)
        return self._is_leader

    async def release(self, api: JetStreamApi) -> None:
        state = await self._read_state(api)
        if state.claim.get("holder") != self._holder_id or (state.uses_fallback and not self._is_leader):
            return
        try:
            await self._replace_message(api, state, {})
        except ApiError as error:
            if not _is_write_rejected(error):
                raise
            if monotonic() < self._claim_expires_at:
                await self._update_stream(api, state, json.dumps({"revision": state.revision}), -1)

    async def _write_claim(
        self, api: JetStreamApi, state: _LeaseState, started_at: float, *, can_renew: bool
    ) -> bool:
        """Return whether this process is the leader for one lease from `started_at`."""
        try:
            if not await self._replace_message(api, state, self._claim):
                return False
        except ApiError as error:
            if not _is_write_rejected(error):
                raise
            if not can_renew:
                # Two leases: the claim must not expire while this process waits one.
                await self._write_fallback(api, state, 2 * self._lease)
                self._claim_expires_at = started_at + 2 * self._lease
                return False
            await self._write_fallback(api, state, self._lease)
            if monotonic() >= self._claim_expires_at:
                return False
        self._claim_expires_at = started_at + self._lease
        return True

    async def _read_state(self, api: JetStreamApi) -> _LeaseState:
        # In this order, the fallback claim never refers to a later revision than the one that is read.
        info = await self._stream.get_info(api)
        if info is None:
            raise BrokerError(f"the stream {self._stream.name} was deleted")
        message = await self._stream.get(api)
        return _LeaseState(
            message.sequence if message else 0,
            _decode_claim(message.data) if message else {},
            _decode_claim(info["config"].get("description", "")),
            info["config"],
        )

    async def _replace_message(self, api: JetStreamApi, state: _LeaseState, claim: Json) -> bool:
        """Return False if another process has replaced it since `state` was read."""
        payload = _encode_compact(claim) if state.fallback_claim else json.dumps(claim).encode()
        if await self._stream.put(api, payload, state.revision) is None:
            return False
        await self._clear_fallback(api, state)
        return True

    async def _write_fallback(self, api: JetStreamApi, state: _LeaseState, lease: float) -> None:
        claim = {
            "holder": self._holder_id,
            "lease": lease,
            "revision": state.revision,
            "nonce": secrets.token_hex(8),
        }
        # Releases without the fallback would acquire the lease as soon as space is free. Their JSON has
        # spaces, so this limit rejects their claim and accepts the compact one.
        max_message_size = len(encode_expected_revision(state.revision) + _encode_compact(self._claim))
        await self._update_stream(api, state, json.dumps(claim), max_message_size)

    async def _clear_fallback(self, api: JetStreamApi, state: _LeaseState) -> None:
        if state.fallback_claim:
            await self._update_stream(api, state, self._stream.description, -1)

    async def _update_stream(
        self, api: JetStreamApi, state: _LeaseState, description: str, max_message_size: int
    ) -> None:
        config = state.stream_config | {"description": description, "max_msg_size": max_message_size}
        await self._stream.update_config(api, config)


def _is_write_rejected(error: ApiError) -> bool:
    return error.is_store_full or error.code == _MESSAGE_TOO_LARGE_CODE


def _encode_compact(claim: Json) -> bytes:
    return json.dumps(claim, separators=(",", ":")).encode()


def _decode_claim(data: str | bytes) -> Json:
    try:
        return dict(json.loads(data))
    except TypeError, ValueError:
        return {}
