"""Regenerates the fixtures: `python -m tests.contract.golden.record --shf PATH`."""

import argparse
import contextlib
import json
import tempfile
import time
from pathlib import Path

from tests.contract.golden import nats_state, rabbitmq_state, redis_state
from tests.contract.golden.files import write_fixture
from tests.contract.golden.pubsub import Subscriber
from tests.contract.golden.scenario import RETRY_DELAY, SUBSCRIPTIONS, Deployment, write_state
from tests.harness import Endpoint, RabbitMQ, Shf, runner, wait_until

STATE_MODULES = {"nats": nats_state, "redis": redis_state, "rabbitmq": rabbitmq_state}


@contextlib.contextmanager
def open_deployment(broker_context, directory):
    with broker_context as broker, Endpoint() as endpoint, Shf(directory) as shf:
        yield Deployment(broker, endpoint, shf)


def record_state(broker_kind, directory):
    module, broker_directory = STATE_MODULES[broker_kind], directory / "broker"
    create_broker = RabbitMQ.create if broker_kind == "rabbitmq" else module.create_broker
    with open_deployment(create_broker(broker_directory), directory / "shf") as deployment:
        write_state(deployment)
        write_fixture(broker_kind, "state", module.dump_state(deployment.broker))
        deployment.broker.stop()
    if broker_kind == "nats":
        nats_state.archive_store(broker_directory)


@contextlib.contextmanager
def open_recorded_broker(broker_kind, directory):
    if broker_kind == "rabbitmq":
        with RabbitMQ.create(directory) as broker:
            rabbitmq_state.load_state(broker)
            yield broker
    else:
        with STATE_MODULES[broker_kind].open_recorded_broker(directory) as broker:
            yield broker


def record_expected_results(broker_kind, directory):
    """Record what the same executable reads from the fixture, and delivers from it."""
    broker_context = open_recorded_broker(broker_kind, directory / "broker")
    with open_deployment(broker_context, directory / "shf") as deployment:
        expected = {"dead_letters": deployment.read_dead_letters()}
        deployment.run_commands(["orders"], "dead replay orders --all")
        if broker_kind == "rabbitmq":
            rabbitmq_state.expire_retries(deployment.broker)
            deployment.run_commands(["orders"], "--drain")
        else:
            expected["queued_requests"], expected["response"] = deployment.read_request_queue()
            deployment.run_commands(SUBSCRIPTIONS, "--drain")
        expected["requests"] = dict(sorted(deployment.get_last_requests().items()))
        write_fixture(broker_kind, "expected", expected)
        write_fixture(broker_kind, "heartbeats", capture_heartbeats(deployment))


def capture_heartbeats(deployment):
    with Subscriber(deployment.broker) as subscriber:
        deployment.start_daemon("orders", rate_limit="10/1s")
        _, periodic_body = wait_until(lambda: subscriber.get_heartbeats(is_response=False))[0]
        subscriber.start_publishing(json.dumps(json.loads(periodic_body) | {"process": "new-replica"}))
        _, response_body = wait_until(lambda: subscriber.get_heartbeats(is_response=True))[0]
    return {"periodic": periodic_body, "response": response_body}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shf", type=Path, required=True, help="the shf executable to record")
    runner.PROGRAM = parser.parse_args().shf.absolute()
    with tempfile.TemporaryDirectory() as directory:
        for broker_kind in STATE_MODULES:
            record_state(broker_kind, Path(directory, "write", broker_kind))
        print(f"Waiting {RETRY_DELAY} s for the recorded retries to become due.", flush=True)
        time.sleep(RETRY_DELAY)
        for broker_kind in STATE_MODULES:
            record_expected_results(broker_kind, Path(directory, "read", broker_kind))


if __name__ == "__main__":
    main()
