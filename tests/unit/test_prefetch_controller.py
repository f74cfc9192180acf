import pytest

from shf.core.models import Message
from shf.delivery.prefetch import MAX_PREFETCH_COUNT, PrefetchController


def create_messages(size):
    return [Message("orders", bytes(size), (), None, None, "key", 1)] * 10


def get_fetch_count(request_count, seconds, size=100, interval=0, free_slot_count=0, messages_per_request=1):
    controller = PrefetchController(0, messages_per_request)
    controller.record_fetch(0, create_messages(size), buffered_count=0)
    return controller.get_fetch_count(
        seconds,
        request_count=request_count,
        buffered_count=0,
        free_slot_count=free_slot_count,
        interval=interval,
    )


def test_slow_endpoint_fetches_only_for_free_slots():
    assert get_fetch_count(2, seconds=1.5) == 0
    assert get_fetch_count(2, seconds=1.5, free_slot_count=1) == 1


def test_fast_endpoint_prefetches_a_tenth_of_a_second_up_to_the_limit():
    assert get_fetch_count(1000, seconds=1) == 100
    assert get_fetch_count(50_000, seconds=1) == MAX_PREFETCH_COUNT


def test_large_messages_are_limited_by_bytes():
    assert get_fetch_count(1000, seconds=0.1, size=2**20) <= 8


def test_batches_of_tiny_messages_are_limited_by_message_count():
    assert get_fetch_count(1000, seconds=0.1, size=1, messages_per_request=1000) <= 9


def test_low_rate_limit_fetches_one_message_regardless_of_free_slots():
    assert get_fetch_count(1, seconds=1, interval=0.5, free_slot_count=64) == 1


@pytest.mark.parametrize(
    ("count_at_fetch", "count_at_arrival", "expected_count"), [(50, 0, 200), (50, 1, 100), (0, 0, 100)]
)
def test_only_an_underrun_doubles_the_prefetch_for_one_second(
    count_at_fetch, count_at_arrival, expected_count
):
    controller = PrefetchController(0)

    def fetch(now, buffered_count=0):
        return controller.get_fetch_count(
            now, request_count=int(1000 * now), buffered_count=buffered_count, free_slot_count=0, interval=0
        )

    fetch(1, count_at_fetch)
    controller.record_fetch(1, create_messages(100), buffered_count=count_at_arrival)

    assert (fetch(1.5), fetch(2.5)) == (expected_count, 100)
