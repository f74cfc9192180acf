"""The topology "cluster": three primaries, each with a replica."""

import contextlib
import itertools

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from tests.harness.ports import HOST, get_free_port
from tests.harness.redis_replicated import FAILURE_TIMEOUT_MS, NODE_OPTIONS, ReplicatedRedis
from tests.harness.redis_server import RedisServer
from tests.harness.waiting import wait_until

SHARD_COUNT = 3
MIGRATE_TIMEOUT_MS = 30_000


def build_cluster_options():
    """Return the options of a cluster node. The default bus port, `port` + 10000, may be in use."""
    return ["--cluster-enabled", "yes", "--cluster-port", get_free_port()]


def run_cluster_command(node, *arguments):
    """Return the raw response, which redis-py would convert for some subcommands."""
    return node.client.execute_command("CLUSTER", *arguments)


class RedisCluster(ReplicatedRedis):
    def __init__(self, directory):
        options = [
            *NODE_OPTIONS,
            *("--cluster-node-timeout", FAILURE_TIMEOUT_MS),
            *("--cluster-replica-validity-factor", 0),  # A replica may take over right after a restart.
        ]
        super().__init__(
            [
                RedisServer(directory / f"node{index}", *build_cluster_options(), *options)
                for index in range(2 * SHARD_COUNT)
            ]
        )
        self._has_joined = False

    @property
    def ports(self):
        return list(map(self._get_translator_port, self.nodes))

    def build_config(self, ports=None):
        if ports:
            self._set_proxy_ports(ports)
        # The last node, so that `url` is not the primary of the test's subject.
        port = ports[0] if ports else self.nodes[-1].port
        return {"redis": {"url": f"redis://{HOST}:{port}", "cluster": True}}

    def start_manual_failover(self, subject):
        run_cluster_command(self.get_replica(subject), "FAILOVER")

    def create_subject_on_each_primary(self):
        subjects_by_primary = {}
        while len(subjects_by_primary) < SHARD_COUNT:
            subject = self.create_subject()
            subjects_by_primary[self.get_primary(subject)] = subject
        return list(subjects_by_primary.values())

    @contextlib.contextmanager
    def migrate_slot(self, subject):
        """Migrate the slot of `subject` to another primary, with the commands that redis-cli uses.

        Yields a function that moves one key, and returns whether there was one. The exit moves the others.
        """
        slot, source = key_slot(subject.encode()), self.get_primary(subject)
        primaries = {self._get_node(port) for _, _, port in self._list_slot_ranges(source)}
        target, other_primary = primaries - {source}
        source_id, target_id = (run_cluster_command(node, "MYID") for node in (source, target))

        def move_key():
            if keys := run_cluster_command(source, "GETKEYSINSLOT", slot, 1):
                source.client.migrate(HOST, target.port, keys, 0, MIGRATE_TIMEOUT_MS)
            return bool(keys)

        run_cluster_command(target, "SETSLOT", slot, "IMPORTING", source_id)
        run_cluster_command(source, "SETSLOT", slot, "MIGRATING", target_id)
        try:
            yield move_key
        finally:
            while move_key():
                pass
            for node in (target, source, other_primary):
                run_cluster_command(node, "SETSLOT", slot, "NODE", target_id)
            self.wait_until_healthy()

    def _join_nodes(self):
        if self._has_joined:
            return
        self._has_joined = True
        primaries, replicas = self.nodes[:SHARD_COUNT], self.nodes[SHARD_COUNT:]
        bounds = [REDIS_CLUSTER_HASH_SLOTS * index // SHARD_COUNT for index in range(SHARD_COUNT + 1)]
        for primary, (start, end) in zip(primaries, itertools.pairwise(bounds), strict=True):
            run_cluster_command(primary, "ADDSLOTSRANGE", start, end - 1)
        for epoch, node in enumerate(self.nodes, 1):
            run_cluster_command(node, "SET-CONFIG-EPOCH", epoch)
        for node, peer in itertools.combinations(self.nodes, 2):
            bus_port = peer.client.config_get("cluster-port")["cluster-port"]
            run_cluster_command(node, "MEET", HOST, peer.port, bus_port)
        wait_until(lambda: all(len(self._list_slot_ranges(node)) == SHARD_COUNT for node in self.nodes))
        for primary, replica in zip(primaries, replicas, strict=True):
            run_cluster_command(replica, "REPLICATE", run_cluster_command(primary, "MYID"))

    def _has_consensus(self):
        views = set()
        for node in self.nodes:
            lines = run_cluster_command(node, "NODES").replace(b"myself,", b"").splitlines()
            roles = frozenset(
                (node_id, flags, primary_id) for node_id, _, flags, primary_id, *_ in map(bytes.split, lines)
            )
            if b"cluster_state:ok" not in run_cluster_command(node, "INFO") or any(
                flags not in (b"master", b"slave") for _, flags, _ in roles
            ):
                return False
            views.add((roles, self._list_slot_ranges(node)))
        return len(views) == 1

    def _get_primary_port(self, subject):
        slot, node = key_slot(subject.encode()), next(node for node in self.nodes if node.is_responsive)
        return next(port for start, end, port in self._list_slot_ranges(node) if start <= slot <= end)

    def _list_slot_ranges(self, node):
        """Return the first slot, the last slot and the primary's port of each range."""
        ranges = run_cluster_command(node, "SLOTS")
        return frozenset((start, end, primary[1]) for start, end, primary, *_ in ranges)
