"""The current code resumes from the state that the released version wrote."""

import hashlib

import pytest

from tests.contract.golden import nats_state, rabbitmq_state
from tests.contract.golden.files import read_fixture
from tests.contract.golden.pubsub import Subscriber
from tests.contract.golden.scenario import INVOICES, build_add_command
from tests.harness import wait_until
from tests.harness.nats_client import NatsError

pytestmark = pytest.mark.slow

on_nats = pytest.mark.parametrize("broker_kind", ["nats"])
on_nats_and_redis = pytest.mark.parametrize("broker_kind", ["nats", "redis"])


@pytest.fixture
def expected(broker_kind):
    """What the released version printed and delivered, given the same state."""
    return read_fixture(broker_kind, "expected")


def assert_rows_match(actual_rows, expected_rows):
    """Assert that both have the same keys and values, except for fields that only `actual_rows` has."""
    assert actual_rows.keys() == expected_rows.keys()
    for key, expected_row in expected_rows.items():
        assert {name: actual_rows[key].get(name) for name in expected_row} == expected_row


def assert_delivered_once(deployment, expected, attempts_by_label):
    """Assert that exactly these messages arrived, as recorded. An attempt of None is not compared."""
    assert sorted(deployment.get_labels()) == sorted(attempts_by_label)
    for label, request in deployment.get_last_requests().items():
        attempt = attempts_by_label[label] or request["shf-attempt"]
        assert request == expected["requests"][label] | {"shf-attempt": str(attempt)}


def find_name(broker_kind, prefix="", suffix=""):
    """Return the only recorded stream, key or queue name with this `prefix` and `suffix`."""
    names = read_fixture(broker_kind, "state")
    (name,) = (name for name in names if name.startswith(prefix) and name.endswith(suffix))
    return name


def test_consumer_position_retries_replays_and_dead_letters_are_read(deployment, broker_kind, expected):
    assert_rows_match(deployment.read_dead_letters(), expected["dead_letters"])
    if broker_kind == "rabbitmq":
        # Delivery does not need the names of the retry queues, but the backlog does.
        (output,) = deployment.run_commands(["orders"], "status --json")
        assert output.json_lines[0]["backlog"] == 4
        rabbitmq_state.expire_retries(deployment.broker)

    deployment.run_commands(["orders"], "dead replay orders --all")
    deployment.run_commands(["orders"], "--drain")

    if broker_kind == "rabbitmq":  # Only a message that shf has not stored gets a key with a payload hash.
        payload_hash = hashlib.sha256(b"unsent\nnot UTF-8: \xff\x00").hexdigest()[:16]
        expected["requests"]["unsent"]["idempotency-key"] += f"-{payload_hash}"
    first_attempts = dict.fromkeys(["replay", "large-replay", "dead", "large-dead", "unsent"], 1)
    assert_delivered_once(deployment, expected, {"retry": 3} | first_attempts)


@on_nats_and_redis
def test_queued_requests_names_and_stored_responses_are_read(deployment, expected):
    queued_requests, response = deployment.read_request_queue()
    assert_rows_match(queued_requests, expected["queued_requests"])
    assert response.items() >= expected["response"].items()
    (duplicate,) = deployment.run_commands(["calls"], build_add_command("call-unsent"), exit_code=1)
    assert "call-unsent" in duplicate.stderr

    deployment.run_commands(["calls"], "--drain")

    assert_delivered_once(deployment, expected, {"call-retry": 3, "call-replay": 1, "call-unsent": 1})


@on_nats_and_redis
def test_leader_lease_is_respected_and_pending_messages_are_recovered(deployment, broker_kind, expected):
    if broker_kind == "redis":
        # The recorded deadline has passed. On NATS the lease runs from when a follower first reads it.
        client, state_key = deployment.broker.client, find_name("redis", "shf:{ledger}", ":state")
        recorded_deadline = client.hget(state_key, "turn-ends")
        client.hset(state_key, "turn-ends", (client.time()[0] + 3600) * 1000)

    daemon = deployment.start_command([INVOICES, "ledger", "emails"], "--drain")
    daemon.wait_for_log("standby", subscription="ledger")
    if broker_kind == "redis":
        assert "ledger-1" not in deployment.get_labels()
        client.hset(state_key, "turn-ends", recorded_deadline)

    assert daemon.wait() == 0
    assert not daemon.get_logs("standby", subscription=INVOICES), "the clean stop had released this lease"
    labels = deployment.get_labels()
    # Whether a request that a stop or crash interrupted counts as an attempt is policy, not format.
    attempts = dict.fromkeys(["invoice-1", "invoice-2", "ledger-1", "ledger-2", "email"])
    assert_delivered_once(deployment, expected, attempts)
    assert labels.index("invoice-1") < labels.index("invoice-2")
    assert labels.index("ledger-1") < labels.index("ledger-2")
    assert int(deployment.get_last_requests()["email"]["shf-attempt"]) >= 2


@on_nats
def test_managed_stream_is_trimmed(deployment):
    stream = find_name("nats", "SHF_orders_")
    deployment.keep_delivered = "1s"

    deployment.start_daemon("orders")

    wait_until(
        lambda: deployment.broker.get_stream_info(stream)["state"]["messages"] == 0, f"{stream} to be trimmed"
    )


@on_nats
def test_managed_stream_gets_subject_update(deployment):
    stream = find_name("nats", "SHF_orders_")

    deployment.start_daemon("orders", subject="returns", stream=stream)

    assert sorted(deployment.broker.get_stream_info(stream)["config"]["subjects"]) == ["orders", "returns"]


@on_nats
def test_presence_subject_is_probed_and_subscribed(deployment):
    storage_id = find_name("nats", "SHF_DEAD_orders_").removeprefix("SHF_DEAD_")
    subject = f"_INBOX.shf._.{storage_id}"

    with Subscriber(deployment.broker, subject) as subscriber:
        deployment.run_commands(["orders"], "seek orders --to first --yes", exit_code=1)
        assert subscriber.messages

    def has_subscriber():
        # Without a subscriber the server responds immediately; a subscribed daemon never does.
        with deployment.broker.connect(timeout=0.5) as client:
            try:
                client.request(subject)
            except NatsError:
                return False
            except TimeoutError:
                return True

    deployment.start_daemon("orders")
    wait_until(has_subscriber, f"a subscriber to {subject}")


@pytest.mark.parametrize("broker_kind", ["rabbitmq"])
def test_dead_letter_command_waits_for_lock_queue(deployment):
    broker, lock_queue = deployment.broker, find_name("rabbitmq", suffix=".dead") + ".lock"

    async def start_command_while_locked(channel):
        await channel.queue_declare(lock_queue, exclusive=True)
        log_offset = len(broker.server.log)
        process = deployment.start_command(["orders"], "dead", "list", "orders", "--json")
        wait_until(lambda: lock_queue in broker.server.log[log_offset:], f"RESOURCE_LOCKED on {lock_queue}")
        assert not process.stdout
        return process

    process = broker.run_on_channel(start_command_while_locked)

    assert process.wait() == 0
    assert len(process.json_lines) == 2


@on_nats
def test_store_archive_matches_json_dump(deployment):
    assert nats_state.dump_state(deployment.broker) == read_fixture("nats", "state")
