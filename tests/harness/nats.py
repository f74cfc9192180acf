"""The `Broker` implementation for NATS JetStream, and its API for the NATS-only tests."""

import contextlib
import json
import uuid

import pytest

from tests.harness.broker import Broker
from tests.harness.nats_client import NatsClient, NatsError
from tests.harness.nats_server import NatsServer, get_server_version
from tests.harness.ports import HOST
from tests.harness.waiting import wait_until


class JetStream(Broker):
    name = "nats"
    max_payload = 1024 * 1024
    topologies = ("single", "cluster")

    def __init__(self, *servers, login=None, tls=None):
        """`login` and `tls` apply to the harness's connections, not to shf's."""
        self.servers = servers
        self.replicated = len(servers) > 1
        self._credentials = {"login": login, "tls": tls}

    @classmethod
    def create(cls, directory, topology="single"):
        servers = NatsServer.create_cluster(directory) if topology == "cluster" else [NatsServer(directory)]
        return cls(*servers)

    def start(self):
        for server in self.servers:
            server.start()
        if self.replicated:
            self.wait_for_leaders()

    def stop(self):
        for server in self.servers:
            server.stop()

    def kill(self):
        for server in self.servers:
            server.kill()

    def kill_leader(self, subject):
        self.wait_for_consumer_leader(subject).kill()

    def wait_for_consumer_leader(self, subject):
        def find_leader():
            # A request during an election gets no response, so the timeout limits the precision.
            with self.connect(timeout=0.5) as client:
                (stream,) = client.request("$JS.API.STREAM.NAMES", json.dumps({"subject": subject}))[
                    "streams"
                ]
                consumer = client.request(f"$JS.API.CONSUMER.NAMES.{stream}")["consumers"][0]
                name = client.request(f"$JS.API.CONSUMER.INFO.{stream}.{consumer}")["cluster"].get("leader")
            return next(
                (server for server in self.servers if server.name == name and server.is_running), None
            )

        return wait_until(lambda: _call_or_none(find_leader), "the consumer to have a leader", timeout=60)

    @property
    def ports(self):
        return [server.port for server in self.servers]

    def build_config(self, ports=None):
        return {"nats": {"url": ",".join(f"nats://{HOST}:{port}" for port in ports or self.ports)}}

    def create_subject(self, **stream_config):
        subject = f"orders-{uuid.uuid4().hex[:8]}"
        self.add_stream(subject.upper(), [subject], **stream_config)
        return subject

    def publish_many(self, subject, bodies, headers=None):
        with self.connect() as client:
            client.request_many(subject, bodies, headers)

    def count_unfinished(self, subject):
        def count_messages():
            stream = self.find_stream(subject)
            replay_streams = self._find_internal_streams(subject, "SHF_REPLAY_")
            return [sum(self._count_unfinished_in_stream(name) for name in [stream, *replay_streams])]

        # A cluster does not respond during an election. The list makes a count of 0 truthy.
        return wait_until(
            lambda: _call_or_none(count_messages), f"the state of {subject}", state=count_messages
        )[0]

    def delete_consumer(self, subject):
        stream = self.find_stream(subject)
        for consumer in self.list_consumers(stream):
            self.call_api(f"CONSUMER.DELETE.{stream}.{consumer['name']}")

    @contextlib.contextmanager
    def reject_dead_letters(self, subject):
        (dead_letter_stream,) = wait_until(
            lambda: self._find_internal_streams(subject, "SHF_DEAD_"), "the dead-letter stream"
        )
        config = self.get_stream_info(dead_letter_stream)["config"]
        self.call_api(f"STREAM.UPDATE.{dead_letter_stream}", **config | {"max_msg_size": 1})
        try:
            yield
        finally:
            self.call_api(f"STREAM.UPDATE.{dead_letter_stream}", **config)

    # JetStream-specific methods.

    def require_version(self, major, minor):
        """Skip the test on an older server."""
        if get_server_version() < (major, minor):
            pytest.skip(f"requires nats-server {major}.{minor}")

    def wait_for_leaders(self):
        wait_until(self._has_leaders, "the cluster to elect its leaders", timeout=60)

    def connect(self, timeout=10):
        server = next((server for server in self.servers if server.is_running), self.servers[0])
        return NatsClient(server.port, timeout=timeout, **self._credentials)

    def call_api(self, operation, /, **arguments):
        with self.connect(timeout=5) as client:
            return client.request(f"$JS.API.{operation}", json.dumps(arguments) if arguments else "")

    def add_stream(self, name, subjects, **config):
        config = {"storage": "file", "num_replicas": len(self.servers)} | config

        def create_stream():
            return self.call_api(f"STREAM.CREATE.{name}", name=name, subjects=subjects, **config)

        if self.replicated:
            # A new cluster has a leader before that leader knows of enough peers.
            wait_until(
                lambda: _call_or_none(create_stream) and self._has_leaders(),
                f"stream {name}",
                state=create_stream,
            )
        else:
            create_stream()

    def list_streams(self):
        return self.call_api("STREAM.NAMES")["streams"] or []

    def get_stream_info(self, name):
        return self.call_api(f"STREAM.INFO.{name}")

    def find_stream(self, subject):
        (name,) = self.call_api("STREAM.NAMES", subject=subject)["streams"]
        return name

    def list_consumers(self, stream):
        names = self.call_api(f"CONSUMER.NAMES.{stream}")["consumers"] or []
        return [self.call_api(f"CONSUMER.INFO.{stream}.{name}") for name in names]

    def _count_unfinished_in_stream(self, stream):
        if consumers := self.list_consumers(stream):
            return sum(consumer["num_pending"] + consumer["num_ack_pending"] for consumer in consumers)
        return self.get_stream_info(stream)["state"]["messages"]

    def _find_internal_streams(self, subject, prefix):
        """Return the streams named `prefix` + STORAGE_ID that exist for the consumers of `subject`."""
        consumers = self.call_api(f"CONSUMER.NAMES.{self.find_stream(subject)}")["consumers"] or []
        return sorted({prefix + name.removeprefix("shf_") for name in consumers} & set(self.list_streams()))

    def _has_leaders(self):
        def check_leaders():
            with self.connect(timeout=1) as client:
                names = client.request("$JS.API.STREAM.NAMES")["streams"] or []
                return all(
                    client.request(f"$JS.API.STREAM.INFO.{name}")["cluster"].get("leader") for name in names
                )

        return _call_or_none(check_leaders)


def _call_or_none(function):
    with contextlib.suppress(NatsError, OSError):
        return function()
