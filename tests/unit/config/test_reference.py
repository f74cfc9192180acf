"""docs/configuration.md matches the config models, and its examples are valid."""

import re

import pytest

from scripts.config_reference import PAGE_PATH, render_page
from shf.config import parse_config

PAGE_TEXT = PAGE_PATH.read_text(encoding="utf-8")


def test_reference_matches_config_models():
    assert render_page(PAGE_TEXT) == PAGE_TEXT, "run: python scripts/config_reference.py"


@pytest.mark.parametrize(
    "example", re.findall(r"```hocon\n(.*?)```", PAGE_TEXT, re.DOTALL), ids=lambda _: "example"
)
def test_example_loads_without_warnings(example, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "token")
    assert parse_config(example).warnings == ()
