"""A bulk delete or replay does not affect dead letters that are stored after it has counted or started."""

import os
import pty
import subprocess
import time

import pytest

from shf.core.selection import MessageFilter
from shf.dead_letters.service import DeadLetterService
from shf.request_queue.dead_letters import QueuedRequestRedactor
from tests.harness import generate_payloads, wait_until
from tests.harness.dead_letters import run_in_thread, run_with_broker, store_dead_letters
from tests.harness.runner import PROGRAM
from tests.harness.waiting import DEFAULT_TIMEOUT

HOUR_NS = 3600 * 10**9


@pytest.fixture
def run_with_prompt(system, tmp_path):
    """Return a function that runs `shf dead` on a terminal, calls `on_prompt`, and then confirms."""

    def run_command(command, *arguments, on_prompt):
        output_path = tmp_path / "output"
        controller_fd, terminal_fd = pty.openpty()
        with output_path.open("wb") as output:
            process = subprocess.Popen(
                [PROGRAM, "dead", command, system.NAME, "--conf", system.shf.config_path, *arguments],
                stdin=terminal_fd,
                stdout=output,
                stderr=output,
            )
        try:
            wait_until(lambda: "[y/N]" in output_path.read_text(), state=output_path.read_text)
            on_prompt()
            os.write(controller_fd, b"y\n")
            assert process.wait(DEFAULT_TIMEOUT) == 0, output_path.read_text()
        finally:
            process.kill()
            process.wait()
            os.close(controller_fd)
            os.close(terminal_fd)
        return output_path.read_text()

    return run_command


@pytest.mark.parametrize("arguments", [["delete", "--status", "400"], ["clear"]], ids=["delete", "clear"])
def test_delete_affects_only_counted_dead_letters_despite_clock_skew(system, run_with_prompt, arguments):
    system.configure(dead_letter={"on_status": [400]})
    past, future = time.time_ns() - HOUR_NS, time.time_ns() + HOUR_NS
    store_dead_letters(system, generate_payloads(15, "past"), past)
    store_dead_letters(system, generate_payloads(5, "future"), future)
    counted_ids = {dead_letter["id"] for dead_letter in system.list_dead_letters()}

    output = run_with_prompt(
        *arguments, on_prompt=lambda: store_dead_letters(system, generate_payloads(25, "late"), past - 1)
    )

    remaining_ids = {dead_letter["id"] for dead_letter in system.list_dead_letters()}
    assert (len(remaining_ids), remaining_ids & counted_ids) == (25, set())
    assert "Permanently delete 20 dead letters of orders?" in output
    assert "Deleted 20 dead letters." in output


def test_replay_skips_messages_that_are_dead_lettered_again_during_it(system, endpoint):
    message_count = 520  # More than one page on every broker.
    endpoint.respond = 400
    system.publish(generate_payloads(message_count))
    system.start(dead_letter={"on_status": [400]})
    system.wait_until_finished()
    replayed_views = []

    def wait_until_dead_lettered_again(views):
        replayed_views.extend(views)
        assert len(replayed_views) <= message_count
        endpoint.wait_for_requests(message_count + len(replayed_views))
        run_in_thread(system.wait_until_finished)

    async def replay_all(broker, subscription):
        service = DeadLetterService(broker, subscription, QueuedRequestRedactor())
        return await service.apply_action("replay", MessageFilter(), on_page=wait_until_dead_lettered_again)

    assert run_with_broker(system, replay_all).count == message_count
    assert sorted(endpoint.bodies) == sorted(generate_payloads(message_count) * 2)
    assert len(system.list_dead_letters()) == message_count
