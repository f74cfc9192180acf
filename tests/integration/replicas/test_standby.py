"""A process whose `endpoint` differs from that of an older process takes no messages."""

import httpx
import pytest

from tests.harness import Endpoint, generate_payloads, get_free_port
from tests.integration.operations.support import AdminClient, reload_config


@pytest.fixture
def other_endpoint(enter_context):
    return enter_context(Endpoint())


def test_copy_with_different_endpoint_takes_no_messages_until_original_stops(
    system, endpoint, other_endpoint, enter_context
):
    original = system.start()
    endpoint.wait_for_delivery(system.publish([b"first"]))
    address = f"127.0.0.1:{get_free_port()}"
    system.forwarder["admin"] = {"listen": address}
    admin = AdminClient(enter_context(httpx.Client(base_url=f"http://{address}", trust_env=False)))

    copy = system.start(endpoint=other_endpoint.url)

    admin.wait_for_states({system.NAME: "standby"})
    assert "queue-group" in admin.get_status()[system.NAME]["reason"]
    assert admin.get("/readyz").status_code == 200
    endpoint.wait_for_delivery(system.publish(generate_payloads(200)))
    assert other_endpoint.requests == []

    original.stop()

    other_endpoint.wait_for_delivery(system.publish([b"last"]))
    (record,) = copy.get_logs("standby")
    assert "different endpoint" in record["cause"]
    assert not original.get_logs("standby")


@pytest.mark.worker_policy
def test_standby_starts_after_original_is_killed(system, endpoint, other_endpoint):
    original = system.start(lease="1s")
    endpoint.wait_for_delivery(system.publish([b"first"]))
    system.start(endpoint=other_endpoint.url, lease="1s").wait_for_log("standby")

    original.kill()

    other_endpoint.wait_for_delivery(system.publish([b"last"]))


@pytest.mark.worker_policy
@pytest.mark.parametrize("first_index", [0, 1], ids=["older first", "newer first"])
def test_rolling_reload_changes_endpoint(system, endpoint, other_endpoint, first_index):
    daemons = [system.start(), system.start()]
    endpoint.wait_for_delivery(system.publish([b"first"]))
    system.configure(endpoint=other_endpoint.url)

    reload_config(daemons[first_index])

    daemons[1].wait_for_log("standby")
    active_endpoint = (other_endpoint, endpoint)[first_index]
    active_endpoint.wait_for_delivery(system.publish(generate_payloads(50)))

    reload_config(daemons[1 - first_index])

    daemons[1].wait_for_log("standby ended")
    daemons[0].stop()
    other_endpoint.wait_for_delivery(system.publish([b"last"]))


@pytest.mark.worker_policy
def test_reload_that_adds_default_queue_group_ends_standby(system, endpoint, other_endpoint):
    system.start(paused=True)
    copy = system.start(endpoint=other_endpoint.url)
    copy.wait_for_log("standby")
    system.forwarder["defaults"] = {"queue_group": "stan-http-forwarder"}
    system.configure(endpoint=other_endpoint.url)

    reload_config(copy)

    other_endpoint.wait_for_delivery(system.publish([b"order"]))


@pytest.mark.worker_policy
def test_drain_exits_with_1_when_standing_by_with_backlog(system, other_endpoint, shf):
    system.start(paused=True)
    system.publish([b"order"])
    system.configure(endpoint=other_endpoint.url)

    run = shf.run("--drain", expect=1)

    assert "standby" in run.get_logs("stopping")[0]["cause"]
    assert other_endpoint.requests == []
