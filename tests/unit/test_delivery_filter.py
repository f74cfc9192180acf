"""The filter between a RabbitMQ socket and aiormq."""

from unittest.mock import Mock

from hypothesis import given, settings
from hypothesis import strategies as st
from pamqp import frame
from pamqp.body import ContentBody
from pamqp.commands import Basic
from pamqp.header import ContentHeader
from pamqp.heartbeat import Heartbeat

from shf.brokers.rabbitmq.delivery_filter import DeliveryFilter

OTHER_FRAME = frame.marshal(Basic.QosOk(), 1)


def encode_delivery(channel_number, tag, chunks):
    method = Basic.Deliver("consumer", tag, False, "", "orders")
    frames = [method, ContentHeader(body_size=sum(map(len, chunks))), *map(ContentBody, chunks)]
    return [frame.marshal(item, channel_number) for item in frames]


def run_filter(data, chunk_size):
    """Return the deliveries of the channels 1 and 2, and the other bytes without heartbeats."""
    deliveries, forwarded = [], []
    delivery_filter = DeliveryFilter(forwarded.append)
    for number in 1, 2:
        delivery_filter.set_callback(Mock(number=number), deliveries.append)
    for offset in range(0, len(data), chunk_size):
        delivery_filter.feed_data(data[offset : offset + chunk_size])
    assert all(forwarded), "each read must show aiormq that the connection is alive"
    summaries = [(delivery.channel.number, delivery.delivery_tag, delivery.body) for delivery in deliveries]
    return summaries, b"".join(item for item in forwarded if item != Heartbeat.value)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.binary(min_size=1, max_size=20), max_size=3), st.integers(1, 300))
def test_deliveries_are_assembled_however_the_bytes_are_split(chunks, chunk_size):
    method, *content = encode_delivery(1, 7, chunks)
    unregistered = b"".join(encode_delivery(3, 9, [b"other"]))
    data = b"".join([method, *encode_delivery(2, 8, [b"between"]), *content, OTHER_FRAME, unregistered])

    deliveries, forwarded = run_filter(data, chunk_size)

    assert deliveries == [(2, 8, b"between"), (1, 7, b"".join(chunks))]
    assert forwarded == OTHER_FRAME + unregistered


def test_delivery_with_malformed_header_is_left_to_aiormq():
    method, _, body = encode_delivery(1, 7, [b"order"])
    data = method + b"\x02\x00\x01\x00\x00\x00\x01\x00\xce" + body

    assert run_filter(data, 1000) == ([], data)
