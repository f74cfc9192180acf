"""A failing message or subscription never blocks another, and memory use stays bounded."""

import re
import sys
from pathlib import Path

import pytest

from tests.harness import ENDLESS, HANG, Endpoint, Response, SystemUnderTest, generate_payloads, wait_until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
HUGE_PAGE_MODE_PATH = Path("/sys/kernel/mm/transparent_hugepage/enabled")
IS_MADVISE_MODE = HUGE_PAGE_MODE_PATH.exists() and "[madvise]" in HUGE_PAGE_MODE_PATH.read_text()


def test_messages_awaiting_retry_hold_no_slot_and_block_no_others(system, endpoint):
    endpoint.respond = lambda request: 500 if request.body.startswith(b"bad") else 200
    bad_bodies = system.publish(generate_payloads(1500, "bad"))  # exceeds JetStream's default max_ack_pending
    good_bodies = system.publish(generate_payloads(100, "good"))

    daemon = system.start(concurrency=4, retry={"schedule": ["1h"]})

    endpoint.wait_for_delivery(good_bodies, timeout=60)
    system.wait_until_unfinished(len(bad_bodies))
    assert sorted(endpoint.bodies) == bad_bodies + good_bodies
    assert 1 <= len(daemon.get_logs("delivery failed")) < 100, "a repeated failure must not flood the log"


def test_failing_subscriptions_do_not_block_healthy_subscription(system, endpoint, shf, enter_context):
    hanging_system = SystemUnderTest(system.broker, enter_context(Endpoint(HANG)), shf)
    unavailable_system = SystemUnderTest(system.broker, enter_context(Endpoint(503)), shf)
    hanging_system.publish(generate_payloads(200))
    unavailable_system.publish(generate_payloads(200))
    daemon = system.start(
        hanging_system.build_subscription(name="stuck", timeout="10m"),
        unavailable_system.build_subscription(name="down"),
        system.build_subscription(),
    )
    wait_until(lambda: hanging_system.endpoint.in_flight == 64)
    daemon.wait_for_log("endpoint down", subscription="down")

    bodies = system.publish(generate_payloads(500))

    system.wait_until_finished()
    assert sorted(endpoint.bodies) == bodies


@linux_only
@pytest.mark.worker_policy
def test_endless_response_uses_bounded_memory_and_does_not_block_delivery(system, endpoint):
    endpoint.respond = lambda request: Response(500 if request.occurrence == 1 else 200, ENDLESS)
    daemon = system.start(timeout="10m")
    initial_rss_mb = daemon.peak_rss_mb

    bodies = system.publish(generate_payloads(8))

    system.wait_until_finished()
    assert sorted(endpoint.bodies) == sorted(bodies * 2)
    assert daemon.peak_rss_mb - initial_rss_mb < 40


@linux_only
@pytest.mark.worker_policy
@pytest.mark.skipif(not IS_MADVISE_MODE, reason="transparent huge pages are not in madvise mode")
@pytest.mark.new_interpreter
def test_daemon_requests_no_huge_pages(system):
    daemon = system.start()
    system.publish(generate_payloads(8))

    system.wait_until_finished()
    assert re.search(r"AnonHugePages: +0 kB", Path(f"/proc/{daemon.pid}/smaps_rollup").read_text())


@linux_only
def test_backlog_is_not_loaded_into_memory(system, endpoint):
    endpoint.respond = Response(delay=0.1)
    daemon = system.start(concurrency=4)
    initial_rss_mb = daemon.peak_rss_mb

    system.publish([b"x" * 50_000] * 2000)  # 100 MB
    endpoint.wait_for_requests(len(endpoint.requests) + 20)

    assert daemon.peak_rss_mb - initial_rss_mb < 40
