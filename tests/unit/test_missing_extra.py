"""The error for a broker whose extra is not installed."""

import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from shf import brokers
from shf.config import ConfigError, parse_config

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
URLS_BY_EXTRA = {"redis": "redis://127.0.0.1:1", "rabbitmq": "amqp://127.0.0.1:1"}


def get_error_text(monkeypatch, extra, installed_modules):
    config = parse_config(f"""forwarder {{
      {extra} {{ url = "{URLS_BY_EXTRA[extra]}" }}
      subscriptions = [{{ subject = orders, endpoint = "http://127.0.0.1:2" }}]
    }}""")
    monkeypatch.setattr(brokers, "find_spec", lambda name: object() if name in installed_modules else None)
    with pytest.raises(ConfigError) as error:
        brokers.check_client_libraries(config)
    return str(error.value)


@pytest.mark.parametrize("extra", URLS_BY_EXTRA)
@pytest.mark.parametrize(
    ("installed_modules", "installer"),
    [
        (["pip"], [sys.executable, "-m", "pip", "install"]),
        ([], ["uv", "pip", "install", "--python", sys.executable]),
    ],
    ids=["pip", "no pip"],
)
def test_hint_installs_requirements_of_extra_and_never_shf_itself(
    monkeypatch, extra, installed_modules, installer
):
    problem, _, command = get_error_text(monkeypatch, extra, installed_modules).partition(": run ")

    assert f"the [{extra}] extra of {PROJECT['name']}" in problem
    assert shlex.split(command) == installer + sorted(PROJECT["optional-dependencies"][extra])
    assert not any(PROJECT["name"] in argument for argument in shlex.split(command)[len(installer) :])


def test_hint_has_no_command_without_installed_metadata(monkeypatch):
    monkeypatch.setattr(brokers, "DISTRIBUTION_NAME", "not-installed")

    error_text = get_error_text(monkeypatch, "redis", ["pip"])

    assert "install shf again from its wheel or source directory" in error_text
    assert "pip" not in error_text
