"""shf logs each subscription's route and its failures. Successes are logged only at debug level."""

import pytest

from tests.harness import generate_payloads

pytestmark = pytest.mark.every_broker


def test_startup_logs_subject_endpoint_and_backlog(system, endpoint):
    system.publish(generate_payloads(200))
    first_process = system.drain()
    system.publish(generate_payloads(3, "later"))
    second_process = system.drain()

    (new_record,), (existing_record,) = (
        first_process.get_logs("forwarding"),
        second_process.get_logs("forwarding"),
    )
    assert (new_record["subscription"], new_record["subject"], new_record["endpoint"]) == (
        system.NAME,
        system.subject,
        endpoint.url,
    )
    assert (new_record["place"], new_record["waiting"]) == ("new", 200)
    assert (existing_record["place"], existing_record["waiting"]) == ("existing", 3)
    assert first_process.get_logs("summary")
    assert len(first_process.get_logs()) == len(first_process.stderr.splitlines()) < 20


@pytest.mark.worker_policy
def test_failure_log_identifies_message_and_cause_and_success_is_logged_at_debug(system, endpoint):
    endpoint.respond = lambda request: 500 if request.occurrence == 1 else 200
    system.forwarder["log"] = {"level": "debug"}
    system.publish([b"order"])

    process = system.drain()

    (failure,) = process.get_logs("delivery failed", subscription=system.NAME)
    assert (failure["status"], failure["attempt"]) == (500, 1)
    assert failure["next_try"]
    if system.broker.has_sequence:
        assert str(failure["sequence"]) == endpoint.requests[0].headers["stan-sequence"]
    assert [record["level"] for record in process.get_logs("delivered")] == ["debug"]
