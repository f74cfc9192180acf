"""Streams whose stored subjects differ from the published ones: transforms, mirrors and sources."""

import pytest

from tests.harness import JetStream, NatsServer, SystemUnderTest, get_free_port, wait_until
from tests.harness.ports import HOST


@pytest.fixture
def transforming_nats(nats):
    nats.require_version(2, 10)
    nats.add_stream("EVENTS", ["in.>"], subject_transform={"src": "in.>", "dest": "out.>"})
    return nats


@pytest.fixture
def hub_and_leaf(tmp_path, enter_context):
    """The hub has the stream ORDERS, and the leaf its mirror SHF_COPY."""
    port = get_free_port()
    hub_server = NatsServer(
        tmp_path / "hub", f'leafnodes {{ listen: "{HOST}:{port}" }}', jetstream="domain: hub"
    )
    hub = enter_context(JetStream(hub_server))
    leaf_config = f'leafnodes {{ remotes: [{{ url: "nats://{HOST}:{port}" }}] }}'
    leaf = enter_context(JetStream(NatsServer(tmp_path / "leaf", leaf_config, jetstream="domain: leaf")))
    hub.add_stream("ORDERS", ["orders.>"])
    wait_until(lambda: "Leafnode connection created" in hub_server.log)
    leaf.add_stream("SHF_COPY", None, mirror={"name": "ORDERS", "external": {"api": "$JS.hub.API"}})
    return hub, leaf


def wait_for_message_count(nats, stream, count):
    wait_until(lambda: nats.get_stream_info(stream)["state"]["messages"] == count, f"{count} in {stream}")


def test_rewritten_subject_is_delivered_from_transforming_stream(transforming_nats, endpoint, shf):
    transforming_nats.publish("in.a", b"a")
    transforming_nats.publish("in.b", b"b")

    SystemUnderTest(transforming_nats, endpoint, shf, "out.a").drain()

    assert endpoint.bodies == [b"a"]
    assert transforming_nats.list_streams() == ["EVENTS"]


@pytest.mark.parametrize("stream", [None, "EVENTS"])
def test_published_subject_is_refused_with_the_stored_one(transforming_nats, endpoint, shf, stream):
    SystemUnderTest(transforming_nats, endpoint, shf, "in.a").configure(stream=stream)

    for arguments in ["--drain"], ["check", "--connect"]:
        assert 'write "out.a" as the subject' in shf.run(*arguments, expect=1).output.replace('\\"', '"')
    assert transforming_nats.list_consumers("EVENTS") == []


def test_reply_is_published_to_transforming_stream(transforming_nats, endpoint, shf):
    system = SystemUnderTest(transforming_nats, endpoint, shf)
    system.publish([b"order"])

    system.drain(reply_subject="in.reply")

    assert transforming_nats.call_api("STREAM.MSG.GET.EVENTS", seq=1)["message"]["subject"] == "out.reply"


def test_source_with_transform_is_found_by_stored_subject(nats, endpoint, shf):
    nats.require_version(2, 10)
    nats.add_stream("EU", ["orders.*"])
    transforms = [{"src": "orders.*", "dest": "all.eu.{{wildcard(1)}}"}]
    nats.add_stream("ALL", None, sources=[{"name": "EU", "subject_transforms": transforms}])
    nats.publish("orders.paid", b"paid")
    wait_for_message_count(nats, "ALL", 1)

    SystemUnderTest(nats, endpoint, shf, "all.eu.paid").drain()

    assert endpoint.bodies == [b"paid"]
    assert nats.list_streams() == ["ALL", "EU"]


def test_subject_that_a_mirror_filters_out_is_refused(nats, endpoint, shf):
    nats.add_stream("ORDERS", ["orders.>"])
    nats.add_stream("PAID", None, mirror={"name": "ORDERS", "filter_subject": "orders.paid"})
    SystemUnderTest(nats, endpoint, shf, "orders.refunded").configure(stream="PAID")

    assert "stores orders.paid, not orders.refunded" in shf.run("--drain", expect=1).output


def test_leaf_node_uses_its_mirror_and_never_creates_a_competing_stream(hub_and_leaf, endpoint, shf):
    hub, leaf = hub_and_leaf
    system = SystemUnderTest(leaf, endpoint, shf, "orders.paid")
    system.configure()
    assert "write stream = SHF_COPY" in shf.run("check", "--connect", expect=1).output
    daemon = shf.start()
    wait_until(lambda: "write stream = SHF_COPY" in daemon.output, state=lambda: daemon.output)

    hub.publish("orders.paid", b"paid")

    endpoint.wait_for_delivery([b"paid"])
    assert "SHF_orders" not in " ".join(leaf.list_streams())


def test_misspelt_stream_is_refused_with_the_stream_that_has_the_subject(nats, endpoint, shf):
    nats.add_stream("ORDERS", ["orders.>"])
    SystemUnderTest(nats, endpoint, shf, "orders.paid").configure(stream="ORDRES")

    assert "write stream = ORDERS" in shf.run("check", "--connect", expect=1).output


def test_streams_that_source_each_other_are_resolved(nats, endpoint, shf):
    nats.require_version(2, 10)
    names = [f"R{index}" for index in range(9)]
    for name in names:
        sources = [{"name": other, "filter_subject": f"{other}.>"} for other in names if other != name]
        nats.add_stream(name, [f"{name}.>"], sources=sources)
    nats.publish("R8.a", b"a")
    wait_for_message_count(nats, "R0", 1)

    SystemUnderTest(nats, endpoint, shf, "R8.a").drain(stream="R0")

    assert endpoint.bodies == [b"a"]


def test_mirror_of_a_remote_bucket_does_not_prevent_stream_creation(nats, endpoint, shf):
    nats.add_stream("KV_config", None, mirror={"name": "KV_config", "external": {"api": "$JS.hub.API"}})

    SystemUnderTest(nats, endpoint, shf, "orders").drain()

    assert nats.find_stream("orders").startswith("SHF_orders")
