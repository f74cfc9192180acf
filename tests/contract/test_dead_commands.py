"""`shf dead`, with no daemon running."""

import pytest

from tests.harness import Response


@pytest.fixture
def system(system, endpoint):
    """Add four dead letters: two with status 400, two with 422."""
    endpoint.respond = lambda request: int(request.body[:3])
    system.publish([b"400 a", b"400 b", b"422 a", b"422 b"])
    system.drain(concurrency=1, dead_letter={"on_status": [400, 422]})
    endpoint.respond = 200
    return system


def get_statuses(dead_letters):
    return [dead_letter["status"] for dead_letter in dead_letters]


@pytest.mark.worker_policy
def test_list_applies_filters(system):
    assert get_statuses(system.list_dead_letters("--status", 422)) == [422, 422]
    recent_dead_letters = system.list_dead_letters("--subject", system.subject, "--since", "1h")
    assert get_statuses(recent_dead_letters) == [400, 400, 422, 422]
    assert system.list_dead_letters("--subject", "another") == []
    assert system.list_dead_letters("--since", "2999-01-01T00:00:00Z") == []


@pytest.mark.worker_policy
def test_delete_accepts_until_as_only_filter(system):
    assert "Deleted 0" in system.run_dead_command("delete", "--until", "1h").stdout
    assert "Deleted 4" in system.run_dead_command("delete", "--until", "2100-01-01T00:00:00Z", "--yes").stdout


@pytest.mark.worker_policy
def test_summary_log_counts_dead_letter_once(system):
    (summary,) = system.shf.processes[0].get_logs("summary")
    assert (summary["delivered"], summary["failed"], summary["dead"]) == (0, 0, 4)


def test_replay_affects_only_given_ids_or_filter_matches(system, endpoint):
    first = system.list_dead_letters()[0]

    system.run_dead_command("replay", expect=2)
    system.run_dead_command("replay", "--all", "--dry-run")
    assert system.unfinished_count == 0

    system.run_dead_command("replay", first["id"])
    system.run_dead_command("replay", "--status", 422)
    system.drain()

    assert sorted(endpoint.delivered) == [b"400 a", b"422 a", b"422 b"]
    assert get_statuses(system.list_dead_letters()) == [400]


def test_delete_requires_confirmation_and_affects_only_given_ids_or_filter_matches(system):
    first, second, *_ = system.list_dead_letters()

    assert "--yes" in system.run_dead_command("delete", "--all", expect=2).stderr
    system.run_dead_command("delete", "--all", "--dry-run")
    system.run_dead_command("delete", first["id"], "--yes")
    system.run_dead_command("delete", "--status", 422, "--yes")

    assert system.list_dead_letters() == [second]
    assert system.unfinished_count == 0
    assert str(first["id"]) in system.run_dead_command("show", first["id"], expect=1).stderr


@pytest.mark.worker_policy
def test_clear_requires_confirmation_and_deletes_all(system):
    assert "--yes" in system.run_dead_command("clear", expect=2).stderr
    assert len(system.list_dead_letters()) == 4

    system.run_dead_command("clear", "--yes")

    assert system.list_dead_letters() == []


@pytest.mark.worker_policy
def test_unknown_subscription_is_usage_error_that_lists_configured_names(system):
    assert system.NAME in system.run_dead_command("list", name="odrers", expect=2).stderr


@pytest.mark.worker_policy
def test_terminal_escape_sequences_in_message_and_response_are_escaped(system, endpoint):
    escape_sequences = "\x1b]0;title\x07\x1b[2J\u009b2J[/bold][link=x]visible"
    endpoint.respond = Response(400, escape_sequences.encode())
    system.publish([escape_sequences.encode()], {"X-Note": escape_sequences})
    system.drain()
    dead_letter = system.list_dead_letters()[-1]

    show_output = system.run_dead_command("show", dead_letter["id"]).stdout
    list_output = system.run_dead_command("list").stdout

    assert show_output.count("[/bold][link=x]visible") >= 2
    assert "422" in list_output
    assert not set(show_output + list_output) & {"\x1b", "\x07", "\u009b"}
