"""Short runs of the scenarios that `python -m tests.chaos` runs at full size."""

import pytest

from tests.chaos.audit import MAX_ATTEMPTS, DeliveryAudit
from tests.chaos.fault_injector import run_faults
from tests.chaos.outage import run_outage
from tests.chaos.soak import find_leaking_metrics
from tests.harness.endpoint import Request


def create_request(body, status, received_at=0):
    return Request(b"POST / HTTP/1.1\r\nIdempotency-Key: key\r\nShf-Attempt: 1", body, received_at, 1, status)


@pytest.mark.timeout(420)  # It restarts the broker twice, which is slow for RabbitMQ on a busy machine.
@pytest.mark.slow
def test_no_message_is_lost_after_every_kind_of_fault(system):
    audit = run_faults(system, message_count=3000, seed=1)

    assert audit.get_violations() == [], audit
    assert audit.published_count == audit.delivered_count + audit.dead_letter_count + audit.pending_count
    assert min(audit.delivered_count, audit.dead_letter_count, audit.pending_count) > 0, (
        "the run missed one of the outcomes"
    )


@pytest.mark.slow
def test_outage_sends_only_probes_and_loses_no_message(system):
    result = run_outage(system, message_count=2000, seconds=2)

    assert result.get_violations() == [], result


def test_audit_reports_loss_despite_duplicates():
    audit = DeliveryAudit.from_results(
        [b"a", b"b", b"c"],
        delivered=[b"a", b"a"],
        dead=[b"a"],
        pending=[b"b"],
        requests=[create_request(b"a", 422)],
    )

    assert (audit.lost_count, audit.duplicate_count, audit.duplicate_dead_letter_count) == (1, 1, 1)
    assert audit.get_violations() == ["no message is lost"]


def test_audit_reports_early_dead_letter_and_stale_duplicate_after_crash():
    bodies = [b"order"]
    requests = [create_request(body, 200, received_at) for received_at in (1, 3) for body in bodies]
    requests += [create_request(b"failing", 500) for _ in range(MAX_ATTEMPTS)]

    audit = DeliveryAudit.from_results(
        [*bodies, b"failing"],
        delivered=bodies * 2,
        dead=[b"failing"],
        pending=[],
        requests=requests,
        crash_periods=[(0, 2)],
    )

    assert audit.get_violations() == [
        "every dead letter follows the policy",
        "a crash repeats only what was in flight",
    ]


def test_leak_detection_distinguishes_growth_from_fluctuation():
    assert find_leaking_metrics([(80 + minute, 40 + 40 * (minute % 3), 33) for minute in range(21)]) == [
        "memory"
    ]
