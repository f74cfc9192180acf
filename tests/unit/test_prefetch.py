from hypothesis import given
from hypothesis import strategies as st

from shf.brokers.rabbitmq.prefetch import get_steady_prefetch
from shf.config import parse_config
from tests.harness import get_free_port

ENDPOINT_PORT = get_free_port()


@given(
    batch_size=st.integers(1, 1000),
    concurrency=st.integers(1, 16),
    rate=st.sampled_from(["none", "1/1s", "50/1s"]),
    held_count=st.integers(0, 5000),
    ack_rate=st.floats(0, 50_000),
)
def test_prefetch_count_is_multiple_of_batch_size(batch_size, concurrency, rate, held_count, ack_rate):
    config = f"""forwarder.subscriptions = [{{
        subject = a, endpoint = "http://127.0.0.1:{ENDPOINT_PORT}/"
        batch.max-messages = {batch_size}, concurrency = {concurrency}, rate-limit = "{rate}"
    }}]"""

    prefetch_count = get_steady_prefetch(
        parse_config(config).subscriptions[0], held_count, ack_rate, message_size=100
    )

    assert prefetch_count >= batch_size
    assert prefetch_count % batch_size == 0


def test_prefetch_count_covers_the_round_trip_to_a_distant_broker():
    config = f'forwarder.subscriptions = [{{ subject = a, endpoint = "http://127.0.0.1:{ENDPOINT_PORT}/" }}]'
    (subscription,) = parse_config(config).subscriptions

    assert get_steady_prefetch(subscription, 64, 10_000, 500, round_trip_time=0.04) > 10_000 * 0.04 * 3
    assert get_steady_prefetch(subscription, 64, 10_000, 2**20, round_trip_time=0.04) <= 64 + 8
