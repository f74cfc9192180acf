import contextlib

import pytest

from tests.contract.golden import nats_state, rabbitmq_state, redis_state
from tests.contract.golden.scenario import Deployment

PRIVATE_BROKER_MODULES = {"nats": nats_state, "redis": redis_state}


@pytest.fixture
def empty_deployment(broker_kind, shared_brokers, tmp_path, endpoint, shf):
    """A deployment on an empty broker. RabbitMQ is shared, because it takes seconds to start."""
    if broker_kind == "rabbitmq":
        broker_context = contextlib.nullcontext(shared_brokers(broker_kind))
    else:
        broker_context = PRIVATE_BROKER_MODULES[broker_kind].create_broker(tmp_path / "broker")
    with broker_context as broker:
        yield Deployment(broker, endpoint, shf)


@pytest.fixture
def deployment(broker_kind, shared_brokers, tmp_path, endpoint, shf):
    """A deployment on a broker that holds the recorded state."""
    if broker_kind == "rabbitmq":
        broker = shared_brokers(broker_kind)
        rabbitmq_state.load_state(broker)
        yield Deployment(broker, endpoint, shf)
    else:
        with PRIVATE_BROKER_MODULES[broker_kind].open_recorded_broker(tmp_path / "broker") as broker:
            yield Deployment(broker, endpoint, shf)
