"""`validate` fails if any configured feature could not store its state, and changes nothing."""

import asyncio

import pytest

from shf.brokers import create_broker
from shf.brokers.errors import BrokerError, NonRetryableBrokerError
from shf.config import parse_config
from tests.harness import JetStream, NatsServer, SystemUnderTest
from tests.harness.nats_server import get_server_version
from tests.harness.runner import format_hocon
from tests.integration.nats.helpers import (
    build_account,
    create_restricted_system,
    find_stream,
    open_client,
    reload_permissions,
)
from tests.integration.nats.operator_mode import Operator

DEAD_LETTERS = {"dead_letter": {"on_status": [400]}}
REQUEST_QUEUE = {"endpoint": None, "requests": {"allow_urls": ["http://127.0.0.1:1"], "keep_responses": "1h"}}


def validate(system, *overrides):
    """Return the error or the warnings, as text, of one subscription for each of `overrides`."""

    async def get_result(broker, subscription):
        try:
            return " ".join(["ok", *(await broker.validate(subscription)).warnings])
        except NonRetryableBrokerError as error:
            return f"error {error}"

    async def run():
        async with create_broker("nats", config) as broker:
            return [await get_result(broker, subscription) for subscription in config.subscriptions]

    subscriptions = [
        system.build_subscription(name=f"s{index}", **keys) for index, keys in enumerate(overrides)
    ]
    config = parse_config(f"forwarder {format_hocon(system.forwarder | {'subscriptions': subscriptions})}")
    return asyncio.run(run())


def connect_once(system, name="s0", **overrides):
    """Return the error or the warnings of a real consumer, as text."""

    async def run():
        async with (
            open_client(system, name=name, **overrides) as (broker, subscription),
            broker.create_consumer(subscription) as consumer,
        ):
            return " ".join((await consumer.connect()).warnings)

    try:
        return asyncio.run(run())
    except BrokerError as error:
        return str(error)


def test_each_missing_permission_is_named(create_system):
    system = create_restricted_system(create_system, ["unused"])
    for denied_subject, overrides, expected_start in [
        ("$JS.ACK.>", {}, "error delivery"),
        ("$JS.API.CONSUMER.CREATE.>", {}, "error delivery"),
        ("$JS.API.CONSUMER.MSG.NEXT.>", {}, "error delivery"),
        ("$JS.API.STREAM.CREATE.>", {"subject": "new"}, "error delivery"),
        ("$JS.API.STREAM.CREATE.>", DEAD_LETTERS, "error dead letters"),
        ("_SHF.*.dead.part", DEAD_LETTERS, "error dead letters"),
        ("_SHF.*.turn", {"ordering": "strict"}, "error leader lease"),
        ("_SHF.*.index.>", REQUEST_QUEUE, "error request queue"),
        ("_SHF.*.response.>", REQUEST_QUEUE, "error stored responses"),
        ("_SHF.*.rate", {"rate_limit": "1/1m"}, "error rate state"),
        ("_SHF.*.attempts.>", {"retry": {"max_attempts": 3}}, "error attempt records"),
        ("_SHF.*.attempts.>", {}, "ok attempt records"),
        ("_SHF.heartbeats.*", {}, "ok replicas share neither"),
        ("$JS.API.INFO", {}, "ok the account's limits are not checked"),
    ]:
        reload_permissions(system, [denied_subject])
        (result,) = validate(system, overrides)
        assert result.startswith(expected_start), (denied_subject, result)
        assert "may not publish" in result


def test_reply_permission_is_checked_or_reported_as_unchecked(create_system):
    system = create_restricted_system(create_system, ["replies.>"])

    denied, allowed = validate(system, {"reply_subject": "replies.a"}, {"reply_subject": "other"})

    if get_server_version() >= (2, 10):
        assert denied == "error replies: NATS permissions: this account may not publish to replies.a"
        assert allowed == "ok"
    else:
        assert denied == "ok replies: the permission to publish to replies.a is not checked"


@pytest.mark.parametrize(
    ("limits", "expected_text"),
    [
        ({"max_streams": 4}, "would be stream 5 of the account, whose max_streams is 4"),
        ({"max_consumers": 1}, "would have 2 consumers, and the account's max_consumers is 1"),
        (
            {"max_file": 7 * 2**20},
            "needs 2MiB of the account's file storage of 7MiB, of which other streams reserve 6MiB",
        ),
    ],
    ids=["streams", "consumers", "storage"],
)
def test_limit_is_summed_over_subscriptions_as_server_does(create_system, limits, expected_text):
    system = create_system(build_account(jetstream=limits), max_bytes=2 * 2**20)
    overrides = {"dead_letter": {"on_status": [400], "max_bytes": "2MiB"}}
    assert validate(system, overrides) == ["ok"]

    before = validate(system, overrides, overrides)
    assert connect_once(system, **overrides) == ""
    after = validate(system, overrides, overrides)

    for first, second in (before, after):
        assert first.startswith("ok")
        assert second.startswith("error")
        assert expected_text in second
    assert "JetStream: " in connect_once(system, "s1", **overrides)


def test_stream_that_cannot_be_created_or_written_is_named(create_system):
    system = create_system(build_account(jetstream={"disk_max_stream_bytes": 2**20}))
    system.broker.add_stream("FULL", ["full"], discard="new", max_msgs=1)
    system.broker.publish_many("full", [b"reply"])
    system.forwarder["nats"]["create_stream"] = {"replicas": 3}

    too_large, full, replicated = validate(
        system,
        {"dead_letter": {"on_status": [400], "max_bytes": "2MiB"}},
        {"reply_subject": "full"},
        {"reply_subject": "new"},
    )

    assert "exceeds the account's limit of 1MiB for each stream" in too_large
    assert full == "error replies: FULL is full: its max_msgs is 1"
    assert "would have 3 replicas, and the server is not clustered" in replicated


def test_full_account_is_named(create_system):
    system = create_system(build_account(jetstream={"max_file": 10_000}))
    system.publish([b"x" * 9500])

    plain, dead_letters = validate(system, {}, DEAD_LETTERS)

    assert plain.startswith("ok attempt records: the account's file storage of 10")
    assert dead_letters.startswith("error dead letters: the account's file storage of 10")


def test_limits_of_tier_apply(create_system, tmp_path):
    operator = Operator(tiers={"R1": {"disk_storage": 2**30, "streams": 2, "consumer": -1}})
    (tmp_path / "user.creds").write_text(operator.credentials_file)
    system = create_system(operator.server_config, login=operator.build_login)
    system.forwarder["nats"]["credentials_file"] = tmp_path / "user.creds"

    assert validate(system, {}) == ["ok"]
    assert "whose max_streams is 2" in validate(system, DEAD_LETTERS)[0]


def test_probes_change_no_stream_or_consumer(system):
    def get_state():
        names = sorted(system.broker.list_streams())
        streams = [(info["config"], info["state"]) for info in map(system.broker.get_stream_info, names)]
        return streams, [info["delivered"] for name in names for info in system.broker.list_consumers(name)]

    overrides = DEAD_LETTERS | {"ordering": "strict"}
    connect_once(system, **overrides)
    system.publish([b"order"])
    (replay_subjects,) = system.broker.get_stream_info(find_stream(system, "SHF_REPLAY_"))["config"][
        "subjects"
    ]
    system.broker.publish_many(replay_subjects.replace("*", "record"), [b"replay"])
    state = get_state()

    assert validate(system, overrides, REQUEST_QUEUE | {"reply_subject": "replies"}) == ["ok", "ok"]
    assert get_state() == state


def test_cluster_reserves_storage_for_each_replica_and_2_9_gets_warning(
    tmp_path, endpoint, shf, enter_context, pytestconfig
):
    if pytestconfig.getoption("topology") != "cluster":
        pytest.skip("starts a cluster")
    servers = NatsServer.create_cluster(tmp_path)
    for server in servers:
        server.config += "\n" + build_account(jetstream={"max_file": 21 * 2**20, "max_bytes_required": True})
    broker = enter_context(JetStream(*servers))
    system = SystemUnderTest(broker, endpoint, shf, broker.create_subject(max_bytes=2 * 2**20))
    assert connect_once(system, **DEAD_LETTERS) == ""

    first, second = validate(system, DEAD_LETTERS, DEAD_LETTERS)

    assert first.startswith("ok")
    assert ("upgrade it to 2.10" in first) == (get_server_version() < (2, 10))
    assert second.startswith("error dead letters")
    assert "insufficient storage" in connect_once(system, "s1", **DEAD_LETTERS)


def test_denied_update_of_existing_consumer_or_stream_is_named(create_system):
    system = create_restricted_system(create_system, ["unused"])
    connect_once(system)
    storage_id = system.broker.list_consumers(system.subject.upper())[0]["name"].removeprefix("shf_")
    system.broker.add_stream(f"SHF_RESPONSE_{storage_id}", [f"_SHF.{storage_id}.response.>"], max_age=10**12)
    reload_permissions(system, ["$JS.API.STREAM.UPDATE.>"])
    assert validate(system, REQUEST_QUEUE)[0].startswith("error stored responses")

    reload_permissions(system, ["$JS.API.CONSUMER.CREATE.>"])
    assert validate(system, {}) == ["ok"]
    assert validate(system, {"lease": "5s"})[0].startswith("ok cannot update ack_wait")
    stream = system.broker.find_stream(system.subject)
    (info,) = system.broker.list_consumers(stream)
    operation = f"CONSUMER.CREATE.{stream}.{info['name']}"
    system.broker.call_api(operation, stream_name=stream, config=info["config"] | {"headers_only": True})
    assert validate(system, {})[0].startswith("error cannot update headers_only")
