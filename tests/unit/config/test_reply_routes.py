"""The index of reply subjects, compared with a direct search."""

from hypothesis import given, settings
from hypothesis import strategies as st

from shf.config import ReplyRoutes, SubscriptionConfig
from shf.core.subjects import overlaps_any

SUBJECTS = ["a", "b", "a.a", "a.b", "b.a", "a.b.c"]
subscription_lists = st.lists(
    st.builds(
        lambda subject, reply_subject: SubscriptionConfig(
            subject=subject, reply_subject=reply_subject, endpoint="http://127.0.0.1:1/"
        ),
        st.sampled_from([*SUBJECTS, "a.*", "*.a", "a.>", "*.b.c"]),
        st.none() | st.sampled_from(SUBJECTS),
    ),
    max_size=6,
)


def consumes_replies(consumer, producer):
    return producer.reply_subject is not None and overlaps_any(producer.reply_subject, consumer.subjects)


def get_cycle_length(subscriptions, start):
    frontier = [start]
    for length in range(1, len(subscriptions) + 1):
        frontier = [
            item for item in subscriptions if any(consumes_replies(item, other) for other in frontier)
        ]
        if any(item is start for item in frontier):
            return length
    return None


@settings(derandomize=True, deadline=None, database=None)
@given(subscription_lists)
def test_consumers_and_shortest_cycles_are_found(subscriptions):
    routes = ReplyRoutes(subscriptions)
    cycle_lengths = {index: len(others) + 1 for index, others in routes.find_cycles()}

    for index, subscription in enumerate(subscriptions):
        expected_consumers = [item for item in subscriptions if consumes_replies(item, subscription)]
        assert routes.find_consumers(subscription) == expected_consumers
        assert cycle_lengths.get(index) == get_cycle_length(subscriptions, subscription)
