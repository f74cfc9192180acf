import asyncio
from types import SimpleNamespace

import httpx
import pytest

from shf.brokers.rabbitmq import RabbitMQBroker
from shf.config import RabbitMQConfig, SubscriptionConfig
from tests.harness import get_free_port
from tests.harness.ports import HOST
from tests.integration.operations.support import AdminClient

SCENARIO_TIMEOUT = 120
PASSWORD = "s3cret/7f3a"


@pytest.fixture(params=["rabbitmq"])
def broker_kind(request):
    return request.param


@pytest.fixture
def run_scenario(broker):
    """`run_scenario(scenario, **overrides)` awaits `scenario(client, subscription)` and returns its result.

    `client` is a RabbitMQBroker, and `subscription` consumes a new queue.
    """
    config = SimpleNamespace(rabbitmq=RabbitMQConfig.model_validate(broker.build_config()["rabbitmq"]))
    fields = {
        "subject": broker.create_subject(),
        "endpoint": f"http://127.0.0.1:{get_free_port()}/",
        "broker": "rabbitmq",
    }

    async def run_with_client(scenario, overrides):
        async with RabbitMQBroker(config) as client, asyncio.timeout(SCENARIO_TIMEOUT):
            return await scenario(client, SubscriptionConfig.model_validate(fields | overrides))

    return lambda scenario, **overrides: asyncio.run(run_with_client(scenario, overrides))


@pytest.fixture
def admin(system):
    """Enable the admin server in the system's config, and return a client."""
    address = f"127.0.0.1:{get_free_port()}"
    system.forwarder["admin"] = {"listen": address}
    with httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=30) as client:
        yield AdminClient(client)


@pytest.fixture
def create_account(broker):
    """`create_account(**permissions)` creates the user `shop` on `/` and `eu/shop`. Returns its URL."""

    def create_user(configure=".*", write=".*", read=".*"):
        broker.server.evaluate(
            'By = <<"test">>, User = <<"shop">>, Vhost = <<"eu/shop">>,'
            f'catch rabbit_auth_backend_internal:add_user(User, <<"{PASSWORD}">>, By),'
            "rabbit_vhost:add(Vhost, By),"
            f"[rabbit_auth_backend_internal:set_permissions(User, V,"
            f'<<"{configure}">>, <<"{write}">>, <<"{read}">>, By)'
            ' || V <- [Vhost, <<"/">>]]'
        )
        return f"amqp://shop:{PASSWORD.replace('/', '%2F')}@{HOST}:{broker.ports[0]}"

    return create_user
