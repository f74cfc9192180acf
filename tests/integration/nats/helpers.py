"""Runs `NatsConsumer` in the test process, against a real server."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

import pytest

from shf.brokers import create_broker
from shf.brokers.errors import BrokerError
from shf.config import parse_config
from shf.core.models import FailureHistory
from tests.harness.nats_server import get_server_version
from tests.harness.runner import format_hocon
from tests.harness.waiting import DEFAULT_TIMEOUT

ADMIN = {"user": "admin", "password": "admin-password"}
APP = {"user": "app", "password": "app-password"}
FAILURES = FailureHistory(
    count=4, first_failed_at=10.5, last_sent_at=12.25, is_poison=True, status=503, reason="status 503"
)


requires_2_10 = pytest.mark.skipif(get_server_version() < (2, 10), reason="needs nats-server 2.10")


def build_account(*, limits=None, jetstream=None):
    """Return a server config with one account, which every client without credentials uses."""
    account = {"jetstream": jetstream or "enabled", "limits": limits or {}, "users": [APP]}
    return f"accounts {{ A: {json.dumps(account)} }}\nno_auth_user: app"


def build_authorization(denied_subjects):
    permissions = {"publish": {"allow": [">"], "deny": denied_subjects}}
    return f"authorization {{ users: {json.dumps([ADMIN, APP | {'permissions': permissions}])} }}"


def create_restricted_system(create_system, denied_subjects):
    system = create_system(
        build_authorization(denied_subjects), login={"user": "admin", "pass": ADMIN["password"]}
    )
    system.forwarder["nats"] |= APP
    return system


def reload_permissions(system, denied_subjects):
    server = system.broker.servers[0]
    server.reload(build_authorization(denied_subjects))


@asynccontextmanager
async def open_client(system, **overrides):
    """Yield a broker client and its subscription. Clients share no state, like processes."""
    overrides = {"retry": {"max_attempts": 10}} | overrides
    forwarder = system.forwarder | {"subscriptions": [system.build_subscription(**overrides)]}
    config = parse_config(f"forwarder {format_hocon(forwarder)}")
    async with create_broker("nats", config) as broker:
        yield broker, config.subscriptions[0]


@asynccontextmanager
async def run_consumer(system, **overrides):
    """Yield a running consumer. Leaving the block without `stop_consumer` is equivalent to a crash."""
    async with (
        open_client(system, **overrides) as (broker, subscription),
        broker.create_consumer(subscription) as consumer,
        asyncio.timeout(DEFAULT_TIMEOUT),
    ):
        await consumer.connect()
        task = asyncio.create_task(_run_with_reconnect(consumer))
        try:
            yield consumer
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task


async def _run_with_reconnect(consumer):
    """Reconnect after a heartbeat timeout, as a worker does.

    A 2.9 server occasionally drops a pull request without a status when a redelivery is due near its expiry.
    """
    while True:
        try:
            await consumer.run()
        except BrokerError as error:
            if "no heartbeat" not in str(error):
                raise
        await consumer.connect()


async def stop_consumer(consumer, messages=()):
    for message in messages:
        consumer.requeue(message)
    await consumer.stop_fetching()
    await consumer.flush()


def find_stream(system, prefix):
    """Return the name of the stream that starts with `prefix`, or None."""
    return next((name for name in system.broker.list_streams() if name.startswith(prefix)), None)


def count_attempt_records(system):
    return system.broker.get_stream_info(find_stream(system, "SHF_ATTEMPTS_"))["state"]["messages"]
