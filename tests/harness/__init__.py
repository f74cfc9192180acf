"""Real servers and the real `shf` command, on loopback, for tests and benchmarks.

The API is synchronous, and every class that starts a server or a process is a context manager that stops it.
`SystemUnderTest` combines them in the default topology: one subject, forwarded to one endpoint.
"""

from tests.harness.broker import Broker
from tests.harness.certificates import create_test_ca
from tests.harness.endpoint import ENDLESS, HANG, RESET, Endpoint, Request, Response
from tests.harness.nats import JetStream
from tests.harness.nats_server import NatsServer
from tests.harness.ports import get_free_port
from tests.harness.proxy import Proxy
from tests.harness.rabbitmq import RabbitMQ
from tests.harness.redis import Redis
from tests.harness.runner import Process, Shf
from tests.harness.system import SystemUnderTest, generate_payloads
from tests.harness.waiting import holds_for_duration, wait_until

# The contract and chaos suites run on each of these. The key is also the tests' marker.
BROKERS = {
    "nats": JetStream,
    "redis": Redis,
    "rabbitmq": RabbitMQ,
}
TOPOLOGIES = sorted({topology for broker in BROKERS.values() for topology in broker.topologies})

__all__ = [
    "BROKERS",
    "ENDLESS",
    "HANG",
    "RESET",
    "TOPOLOGIES",
    "Broker",
    "Endpoint",
    "JetStream",
    "NatsServer",
    "Process",
    "Proxy",
    "RabbitMQ",
    "Redis",
    "Request",
    "Response",
    "Shf",
    "SystemUnderTest",
    "create_test_ca",
    "generate_payloads",
    "get_free_port",
    "holds_for_duration",
    "wait_until",
]
