"""What the Sentinel and Cluster topologies share."""

import abc
import contextlib
import re

import redis

from tests.harness.proxy import Proxy
from tests.harness.redis_broker import RedisBroker
from tests.harness.waiting import wait_until

# How long a node may be silent before it is considered down. A busy machine must not cause a failover.
FAILURE_TIMEOUT_MS = 2000
# Covers a repeated election, and the 30 s for which a sentinel that was starved of CPU time does nothing.
RECOVERY_TIMEOUT = 90
NODE_OPTIONS = ("--appendonly", "yes", "--repl-diskless-sync-delay", 0)

# The port after a host in the responses of SENTINEL and CLUSTER SLOTS, and in a redirect.
_ANNOUNCED_PORT_PATTERN = re.compile(rb"(127\.0\.0\.1(?:\r\n\$5\r\n|\r\n:|:))(\d{5})(?=\r\n)")


class PortTranslator(Proxy):
    """Replaces the ports that a server announces, so that shf connects to a test's proxies instead."""

    def __init__(self, target_port, replacements):
        """`replacements` is by port, and may change. All ports of the harness have five digits."""
        super().__init__(target_port)
        self._replacements = replacements

    async def _handle_client(self, client_reader, client_writer):
        write = client_writer.write
        client_writer.write = lambda data: write(_ANNOUNCED_PORT_PATTERN.sub(self._replace_port, data))
        await super()._handle_client(client_reader, client_writer)

    def _replace_port(self, match):
        return b"%b%d" % (match[1], self._replacements.get(int(match[2]), int(match[2])))


class ReplicatedRedis(RedisBroker):
    """Each primary has one replica. `ports` starts with the primary of the most recently created subject."""

    replicated = True

    def __init__(self, nodes):
        self.nodes = nodes
        self._proxy_ports = {}  # by node port
        self._translators = {}  # by server port
        self._exit_stack = contextlib.ExitStack()

    @classmethod
    def create(cls, directory, topology=None):
        return cls(directory)

    def __exit__(self, *_):
        with self._exit_stack:
            self.kill()

    def start(self):
        for server in self._list_servers():
            server.spawn()
        for server in self._list_servers():
            server.start()
        self._join_nodes()
        self.wait_until_healthy()

    def stop(self):
        for server in self._list_servers():
            server.stop()

    def kill(self):
        for server in self._list_servers():
            server.kill()

    def kill_leader(self, subject):
        self.get_primary(subject).kill()

    def create_subject(self):
        subject = super().create_subject()
        primary = self.get_primary(subject)
        self.nodes.sort(key=lambda node: node is not primary)
        return subject

    def publish_many(self, subject, bodies, headers=None):
        """Also wait for the replica, if it runs, so that a failover keeps `bodies`."""
        super().publish_many(subject, bodies, headers)
        self.wait_for_replication(subject)

    def get_client(self, subject):
        return self.get_primary(subject).client

    # Redis-specific methods.

    def get_primary(self, subject):
        """Return the node that serves `subject`. During a failover, wait for it."""

        def find_serving_primary():
            with contextlib.suppress(redis.RedisError):
                node = self._get_node(self._get_primary_port(subject))
                if node.is_responsive and _is_primary(node):
                    node.client.exists(subject)  # raises while the cluster is down
                    return node
            return None

        return wait_until(find_serving_primary, f"a primary for {subject}", timeout=RECOVERY_TIMEOUT)

    def get_replica(self, subject):
        """Return the connected replica of the primary of `subject`, or None."""
        replica_info = self.get_client(subject).info("replication").get("slave0")
        return replica_info and self._get_node(replica_info["port"])

    def wait_for_replication(self, subject):
        """Wait until the replica, if it is responsive, has every write so far."""
        if (replica := self.get_replica(subject)) and replica.is_responsive:
            offset = self.get_client(subject).info("replication")["master_repl_offset"]
            wait_until(lambda: replica.client.info("replication")["master_repl_offset"] >= offset)

    def wait_until_healthy(self):
        """Wait until every replica is in sync, and any primary can fail over."""

        def is_healthy():
            with contextlib.suppress(redis.RedisError):
                link_states = [
                    node.client.info("replication").get("master_link_status") for node in self.nodes
                ]
                return link_states.count("up") == len(self.nodes) // 2 and self._has_consensus()

        wait_until(is_healthy, "all nodes to join", timeout=RECOVERY_TIMEOUT)

    @abc.abstractmethod
    def start_manual_failover(self, subject):
        """Promote the replica, while the primary of `subject` keeps running."""

    def _list_servers(self):
        """Return all processes, in the order in which they stop."""
        return self.nodes

    def _get_node(self, port):
        (node,) = (node for node in self.nodes if node.port == port)
        return node

    def _get_translator_port(self, server):
        if server.port not in self._translators:
            translator = PortTranslator(server.port, self._proxy_ports)
            self._translators[server.port] = self._exit_stack.enter_context(translator)
        return self._translators[server.port].port

    def _set_proxy_ports(self, ports):
        """Announce `ports` for the first nodes, and the entries of `self.ports` for the others."""
        ports = [*ports, *self.ports[len(ports) :]]
        self._proxy_ports.update(zip((node.port for node in self.nodes), ports, strict=True))

    def _join_nodes(self):
        """Assign the roles, if the servers' options cannot."""

    @abc.abstractmethod
    def _has_consensus(self):
        """Return whether all servers know each other and agree on the roles."""

    @abc.abstractmethod
    def _get_primary_port(self, subject):
        """Return the port that a responsive server announces for the primary of `subject`."""


def _is_primary(node):
    return node.client.info("replication")["role"] == "master"
