"""Entries with an unusual ID or number of fields."""

from shf.brokers.redis.codec import MessageDecoder
from shf.config import parse_config

CONFIG = """forwarder {
  redis { url = "redis://127.0.0.1:1" }
  subscriptions = [{ subject = a, endpoint = "http://127.0.0.1:2" }]
}"""


def test_entry_id_beyond_timestamp_range_gives_no_timestamp():
    decoder = MessageDecoder(parse_config(CONFIG).subscriptions[0])
    timestamps = [
        decoder.decode_source_entry(entry_id, [b"data", b""]).timestamp
        for entry_id in (b"5-0", b"%d-1" % 10**18)
    ]
    assert timestamps == [5_000_000, None]


def test_entry_with_too_many_headers_is_dead_lettered(system):
    system.publish([b"many headers"], {f"ce-{number}": "x" for number in range(40_000)})
    system.publish([b"plain"])
    system.drain(retry={"max_attempts": 2})
    assert system.endpoint.bodies == [b"plain"]
    assert "over 2,000 headers" in system.list_dead_letters()[0]["reason"]
