"""The topology "sentinel": a primary, a replica and three sentinels."""

from tests.harness.ports import HOST
from tests.harness.redis_replicated import FAILURE_TIMEOUT_MS, NODE_OPTIONS, ReplicatedRedis
from tests.harness.redis_server import RedisServer

MASTER_NAME = "main"
SENTINEL_COUNT = 3


def create_sentinel(directory, primary_port, *config_lines, quorum=2):
    config_lines = [
        f"sentinel monitor {MASTER_NAME} {HOST} {primary_port} {quorum}",
        f"sentinel down-after-milliseconds {MASTER_NAME} {FAILURE_TIMEOUT_MS}",
        f"sentinel failover-timeout {MASTER_NAME} {2 * FAILURE_TIMEOUT_MS}",
        *config_lines,
    ]
    return RedisServer(directory, "--sentinel", config_lines=config_lines)


def build_sentinel_config(ports):
    return {"master": MASTER_NAME, "addresses": [f"{HOST}:{port}" for port in ports]}


class RedisSentinel(ReplicatedRedis):
    def __init__(self, directory):
        primary = RedisServer(directory / "node0", *NODE_OPTIONS, config_lines=[])
        replica = RedisServer(
            directory / "node1", *NODE_OPTIONS, config_lines=[f"replicaof {HOST} {primary.port}"]
        )
        super().__init__([primary, replica])
        # Without this line a sentinel would discover the replica only after up to 10 s.
        replica_line = f"sentinel known-replica {MASTER_NAME} {HOST} {replica.port}"
        self.sentinels = [
            create_sentinel(directory / f"sentinel{index}", primary.port, replica_line)
            for index in range(SENTINEL_COUNT)
        ]

    @property
    def ports(self):
        return [node.port for node in self.nodes]

    def build_config(self, ports=None):
        sentinel_ports = [sentinel.port for sentinel in self.sentinels]
        if ports:
            self._set_proxy_ports(ports)
            sentinel_ports = list(map(self._get_translator_port, self.sentinels))
        # shf ignores the address in `url`. Nothing listens on port 1.
        return {"redis": {"url": f"redis://{HOST}:1", "sentinel": build_sentinel_config(sentinel_ports)}}

    def start_manual_failover(self, subject):
        self.sentinels[-1].client.execute_command("SENTINEL", "FAILOVER", MASTER_NAME)

    def _list_servers(self):
        return [*self.sentinels, *self.nodes]

    def _has_consensus(self):
        for sentinel in self.sentinels:
            state = _get_master_state(sentinel)
            peers = sentinel.client.sentinel_sentinels(MASTER_NAME, return_responses=True)
            replicas = sentinel.client.sentinel_slaves(MASTER_NAME)
            if not (
                state["flags"] == "master"
                and [peer["flags"] for peer in peers] == ["sentinel"] * (SENTINEL_COUNT - 1)
                and [(replica["flags"], replica["master-port"]) for replica in replicas]
                == [("slave", state["port"])]
            ):
                return False
        return True

    def _get_primary_port(self, subject):
        states = [_get_master_state(sentinel) for sentinel in self.sentinels if sentinel.is_responsive]
        # The sentinel that leads a failover has the new epoch before it has the new port.
        return max(states, key=lambda state: (state["config-epoch"], state["flags"] == "master"))["port"]


def _get_master_state(sentinel):
    return sentinel.client.sentinel_master(MASTER_NAME, return_responses=True)
