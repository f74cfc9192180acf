"""Help, version, config lookup and exit codes of the `shf` command."""

import json
import os
import signal
from importlib.metadata import version

import pytest

from shf.cli.main import COMMANDS
from tests.harness import get_free_port, wait_until

# No server listens on these ports.
NATS_URL = f"nats://127.0.0.1:{get_free_port()}"
ENDPOINT_ADDRESS = f"127.0.0.1:{get_free_port()}"


def build_config_text(subject):
    endpoint_url = f"http://u:hunter2@{ENDPOINT_ADDRESS}/?key=s3cret"
    return f"""forwarder {{
      nats.url = "{NATS_URL}"
      subscriptions = [{{ subject = {subject}, endpoint = "{endpoint_url}" }}]
    }}"""


def get_effective_subject(shf, *arguments, **options):
    effective_config = json.loads(shf.run(*arguments, **options).stdout)
    return effective_config["subscriptions"][0]["subject"]


@pytest.mark.slow
@pytest.mark.new_interpreter
def test_help_lists_every_command_and_every_command_has_help(shf):
    help_text = shf.run("--help").stdout
    assert all(f"\n  {name} " in help_text for name in COMMANDS)
    assert all(f"Usage: shf {name}" in shf.run(name, "--help").stdout for name in COMMANDS)


@pytest.mark.new_interpreter
def test_version_matches_package_version(shf):
    assert shf.run("--version").stdout == f"shf {version('stream-http-forwarder')}\n"


@pytest.mark.parametrize(
    "arguments", ["check -conf a.conf", "check --conf a.conf", "check -conf=a.conf", "-conf a.conf check"]
)
def test_conf_option_overrides_config_variable(shf, arguments):
    (shf.directory / "a.conf").write_text(build_config_text("flag"))
    assert (
        get_effective_subject(shf, *arguments.split(), env={"CONFIG": build_config_text("variable")})
        == "flag"
    )


@pytest.mark.parametrize(
    "arguments", ["-conf a.conf dead list", "dead -conf a.conf list", "queue -conf a.conf list"]
)
def test_conf_option_is_accepted_before_subcommand(shf, arguments):
    (shf.directory / "a.conf").write_text(build_config_text("flag"))
    assert "the config has flag" in shf.run(*arguments.split(), "other", expect=2).stderr


def test_config_variable_overrides_default_file(shf):
    shf.configure(build_config_text("file"))
    assert get_effective_subject(shf, "check", env={"CONFIG": build_config_text("variable")}) == "variable"
    assert get_effective_subject(shf, "check") == "file"


def test_check_redacts_secrets(shf):
    shf.configure(build_config_text("orders"))
    output = shf.run("check").output
    assert ENDPOINT_ADDRESS in output
    assert "hunter2" not in output
    assert "s3cret" not in output


@pytest.mark.parametrize("command", [["check"], [], ["publish", "a", "x"], ["dead", "list", "a"]])
def test_invalid_config_reports_all_problems_and_exits_with_2(shf, command):
    shf.configure(f"""forwarder {{
      nats.url = "{NATS_URL}"
      subscriptions = [{{ subject = a, endpoint = nowhere, timout = 1s }}]
    }}""")
    problems = shf.run(*command, expect=2).stderr
    assert "2 problems" in problems
    assert "http://" in problems
    assert "timeout" in problems


@pytest.mark.parametrize(
    "signal_number", [signal.SIGTERM, signal.SIGINT], ids=lambda signal_number: signal_number.name
)
@pytest.mark.new_interpreter
def test_signals_during_startup_exit_cleanly_even_after_sighup(shf, signal_number):
    os.mkfifo(pipe := shf.directory / "slow.conf")
    daemon = shf.start("-conf", pipe)
    with pipe.open("w"):  # Returns once shf has started to read its config.
        daemon.send_signal(signal.SIGHUP)
        # Python defers a handler until the read returns if its signal arrives just before the read begins.
        wait_until(lambda: daemon.send_signal(signal_number) or not daemon.is_running)
        assert daemon.wait() == 0


def test_unknown_subscription_error_lists_existing_names(shf):
    shf.configure(build_config_text("orders"))
    assert "the config has orders" in shf.run("publish", "order", "x", expect=2).stderr


def test_invalid_proxy_is_config_error(shf):
    subscription = {"subject": "a", "endpoint": "http://orders.invalid:80/"}
    shf.configure({"nats": {"url": NATS_URL}, "subscriptions": [subscription]})
    assert (
        "proxy"
        in shf.run(env={"HTTP_PROXY": f"gopher://127.0.0.1:{get_free_port()}"}, expect=2).stderr.lower()
    )
