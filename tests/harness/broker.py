"""The broker-independent interface that the contract and chaos suites use."""

import abc
import time


class Broker(abc.ABC):
    """A private broker that runs inside `with`. Tests share one instance and use separate subjects."""

    name: str  # the name of its block in shf's config
    max_payload: int  # the maximum size of a published body, in bytes
    supports_fan_out = True  # two subscriptions on one subject each get every message
    has_sequence = True  # requests carry Stan-Sequence and Stan-Timestamp
    has_durable_consumer = True  # each subscription has a consumer or group, which can be deleted
    unsupported_settings = ()  # subscription keys that shf rejects for this broker
    topologies = ("single",)  # what `create` accepts
    replicated = False  # it has several nodes, and supports `kill_leader`

    @classmethod
    @abc.abstractmethod
    def create(cls, directory, topology="single"):
        """Return a broker with one of `topologies` that stores its files in `directory`."""

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    @abc.abstractmethod
    def start(self):
        """Start every stopped node with its previous ports and data, and wait until it is ready."""

    @abc.abstractmethod
    def stop(self):
        """Shut down cleanly."""

    @abc.abstractmethod
    def kill(self):
        """Kill every node immediately, as in a crash."""

    def restart(self):
        self.stop()
        self.start()

    def delete_stale_state(self):  # noqa: B027
        """Delete the state of earlier tests, if it would slow down later ones."""

    def wait_for_persistence(self):
        """Sleep: a broker persists acks and counters after confirming them, and does not signal it."""
        time.sleep(0.5)

    def kill_leader(self, subject):
        """Kill the node that serves the subject's consumer. `start` restarts it."""
        raise NotImplementedError(f"the harness runs {self.name} as a single node")

    def wait_for_consumer_leader(self, subject):  # noqa: B027
        """Wait until the subject's consumer has a running leader, if it has one apart from its stream."""

    @property
    @abc.abstractmethod
    def ports(self):
        """The client port of each node."""

    @abc.abstractmethod
    def build_config(self, ports=None):
        """Return this broker's part of the `forwarder` block. `ports`, of proxies, replace `self.ports`."""

    @abc.abstractmethod
    def create_subject(self):
        """Return a new subject that stores messages even before shf first runs."""

    def publish(self, subject, body, headers=None):
        self.publish_many(subject, [body], headers)

    @abc.abstractmethod
    def publish_many(self, subject, bodies, headers=None):
        """Publish `bodies` in order, and return once the broker has confirmed all of them."""

    @abc.abstractmethod
    def count_unfinished(self, subject):
        """Count the messages that are ready, in flight or due for a retry or replay, in all subscriptions."""

    def delete_consumer(self, subject):
        """Delete the consumers or groups of `subject`, and keep its messages."""
        raise NotImplementedError(f"{self.name} has no durable consumer to delete")

    @abc.abstractmethod
    def reject_dead_letters(self, subject):
        """Return a context in which storing a dead letter fails. shf must already have connected."""
