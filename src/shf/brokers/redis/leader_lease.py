"""The leader lease of an ordered subscription, stored in its `state` hash."""

from shf.brokers.redis.scripts import ScriptRunner


class LeaderLease:
    def __init__(self, lease_ms: int) -> None:
        self._lease_ms = lease_ms
        self._is_leader = False

    async def acquire(self, scripts: ScriptRunner) -> bool:
        """Acquire or renew the lease, and return whether this process is the leader."""
        # A leader may only renew. If it could take over, it would not notice an intervening leader.
        may_take_over = int(not self._is_leader)
        self._is_leader = bool(await scripts.run("leader_lease", self._lease_ms, may_take_over))
        return self._is_leader

    async def release(self, scripts: ScriptRunner) -> None:
        await scripts.run("leader_lease", 0, 0)
