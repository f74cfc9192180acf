"""Replicas of the released version and of the current code share one rate limit."""

import itertools
import json
import statistics

import pytest

from tests.contract.golden.files import read_fixture
from tests.contract.golden.pubsub import Subscriber
from tests.harness import wait_until

pytestmark = pytest.mark.slow

RATE_PER_SECOND = 40
SAMPLE_COUNT = 16
# The released version drops a replica after five of its own heartbeats, which are 0.5 s apart.
MAX_HEARTBEAT_INTERVAL = 1.0


def get_median_interval(timestamps):
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(timestamps))


def wait_for_rate(endpoint, expected_rate):
    def get_rate():
        return 1 / get_median_interval(request.received_at for request in endpoint.requests[-SAMPLE_COUNT:])

    endpoint.wait_for_requests(SAMPLE_COUNT)
    wait_until(
        lambda: get_rate() == pytest.approx(expected_rate, rel=0.1), f"{expected_rate}/s", state=get_rate
    )


@pytest.mark.parametrize(
    ("broker_kind", "heartbeat_kind"),
    [("nats", "periodic"), ("redis", "periodic"), ("rabbitmq", "periodic"), ("nats", "response")],
)
def test_daemon_shares_rate_with_released_replica(empty_deployment, broker_kind, heartbeat_kind):
    broker, endpoint = empty_deployment.broker, empty_deployment.endpoint
    recorded_body = read_fixture(broker_kind, "heartbeats")[heartbeat_kind]
    recorded_heartbeat = json.loads(recorded_body)

    with Subscriber(broker) as subscriber:
        empty_deployment.start_daemon("orders", rate_limit=f"{RATE_PER_SECOND}/1s")
        broker.publish_many("orders", [b"order"] * 1000)
        wait_for_rate(endpoint, RATE_PER_SECOND)
        assert not subscriber.get_heartbeats(is_response=True)

        subscriber.start_publishing(recorded_body)
        wait_for_rate(endpoint, RATE_PER_SECOND / 2)
        wait_until(lambda: len(subscriber.get_heartbeats(is_response=False)) >= 3, "3 periodic heartbeats")

    periodic_heartbeats, responses = (
        subscriber.get_heartbeats(is_response=is_response) for is_response in (False, True)
    )
    # A new replica's periodic heartbeat gets an immediate response. A response gets none.
    assert bool(responses) == (heartbeat_kind == "periodic")
    assert get_median_interval(timestamp for timestamp, _ in periodic_heartbeats) < MAX_HEARTBEAT_INTERVAL
    heartbeats = [json.loads(body) for _, body in periodic_heartbeats + responses]
    (process_id,) = {heartbeat["process"] for heartbeat in heartbeats}
    assert isinstance(process_id, str)
    assert process_id != recorded_heartbeat["process"]
    assert all(heartbeat["places"] == recorded_heartbeat["places"] for heartbeat in heartbeats)
