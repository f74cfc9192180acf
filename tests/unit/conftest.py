"""An `async def` test in this directory runs in virtual time, and fails if a worker crashes."""

import inspect
import logging

import pytest
import structlog
from hypothesis import settings

from tests.harness.virtual_time import run_in_virtual_time

settings.register_profile("quick", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def log_lines():
    """The log, from level info. A test that expects a crash removes its line."""
    lines = []

    def capture_line(_logger, _level, line):
        if line.get("exc_info"):
            line = structlog.processors.format_exc_info(_logger, _level, line)
        lines.append(line)
        raise structlog.DropEvent

    previous_config = structlog.get_config()
    structlog.configure(
        processors=[capture_line], wrapper_class=structlog.make_filtering_bound_logger(logging.INFO)
    )
    yield lines
    structlog.configure(**previous_config)
    assert not [line["exception"] for line in lines if line["event"] == "worker crashed"][:1]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    run_in_virtual_time(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names}))
    return True
