"""Fails when a part of aiormq or pamqp changes that shf/brokers/rabbitmq/client.py overrides or relies on.

After a library upgrade, check the override against the new source, and then update the hash.
"""

import hashlib
import inspect
import pkgutil

import pytest

SOURCE_HASHES = {
    # Client: FRAME_BUFFER_SIZE, the handshake and channel numbers
    "aiormq:Connection.__init__": "c2a095015c45",
    "aiormq:Connection._rpc": "3d19dbc59f6b",
    "aiormq:Connection.connect": "d3cb9b12ee89",
    "aiormq:Connection.channel": "5f3ecbe77849",
    # DeliveryFilter and write_frames
    "aiormq:Channel.__init__": "3117c1d7ae3e",
    "aiormq:Channel._on_deliver_frame": "7f83c58c6550",
    "aiormq:Channel._on_cancel_frame": "13a7fde06d94",
    "aiormq:Channel.basic_consume": "70e00bea753b",
    "aiormq.abc:ChannelFrame.marshall": "3f726b14412d",
    # patch_pamqp
    "pamqp.decode": "2e7008743562",
    "pamqp.base": "e70ab476b2ea",
}


@pytest.mark.parametrize("name", SOURCE_HASHES)
def test_library_source_is_unchanged(name):
    source = inspect.getsource(pkgutil.resolve_name(name))

    assert hashlib.sha256(source.encode()).hexdigest()[:12] == SOURCE_HASHES[name]
