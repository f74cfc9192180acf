"""Which other processes use the same broker, according to their heartbeats."""

import math
from dataclasses import dataclass

from shf.delivery.replicas.heartbeat import EndpointClaim, Heartbeat

HEARTBEAT_INTERVAL = 0.5
MAX_MISSED_HEARTBEATS = 4
# Own heartbeats that return closer together than this count once: peers had no time to send theirs.
MIN_ECHO_INTERVAL = 0.8 * HEARTBEAT_INTERVAL


@dataclass(slots=True)
class _Peer:
    heartbeat: Heartbeat
    missed_count: int = 0


class Membership:
    """A peer's absence is counted in this process's own heartbeats that came back, not in seconds, so
    that a process that is stalled or disconnected does not conclude that it is alone.
    """

    def __init__(self, process_id: str) -> None:
        self.process_id = process_id
        self._peers: dict[str, _Peer] = {}
        self._last_echo_time = -math.inf

    @property
    def has_peers(self) -> bool:
        return bool(self._peers)

    def record_heartbeat(self, heartbeat: Heartbeat) -> bool:
        """Record a peer's heartbeat. Return whether the peer is new, or its subscriptions have changed."""
        peer = self._peers.get(heartbeat.process_id)
        self._peers[heartbeat.process_id] = _Peer(heartbeat)
        if peer is None:
            return True
        previous = peer.heartbeat
        return previous is not heartbeat and (
            previous.storage_ids != heartbeat.storage_ids or previous.claims != heartbeat.claims
        )

    def record_echo(self, now: float) -> bool:
        """Record that this process's own heartbeat came back. Return whether a peer has expired."""
        if now - self._last_echo_time < MIN_ECHO_INTERVAL:
            return False
        self._last_echo_time = now
        for peer in self._peers.values():
            peer.missed_count += 1
        expired_ids = [key for key, peer in self._peers.items() if peer.missed_count > MAX_MISSED_HEARTBEATS]
        for process_id in expired_ids:
            del self._peers[process_id]
        return bool(expired_ids)

    def get_rank_and_size(self, storage_id: str) -> tuple[int, int]:
        """Return this process's index among those that share the rate of `storage_id`, and their number."""
        peer_ids = [key for key, peer in self._peers.items() if storage_id in peer.heartbeat.storage_ids]
        return sum(peer_id < self.process_id for peer_id in peer_ids), len(peer_ids) + 1

    def get_claims(self, claim_key: str) -> dict[str, EndpointClaim]:
        """Return the peers' claims to one subscription, by process ID."""
        return {
            process_id: claim
            for process_id, peer in self._peers.items()
            if (claim := peer.heartbeat.claims.get(claim_key))
        }
