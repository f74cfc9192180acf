import asyncio
import contextlib
import inspect

import pytest

from shf.brokers import create_broker
from shf.config import load_config
from tests.harness import SystemUnderTest
from tests.harness.redis import Redis


@pytest.fixture
def create_system(tmp_path, endpoint, shf, enter_context):
    """Return a factory for a system whose Redis server has the given command-line options."""
    return lambda *options, **keyword_options: SystemUnderTest(
        enter_context(Redis(tmp_path / "redis", *options, **keyword_options)), endpoint, shf
    )


@pytest.fixture
def system(create_system):
    return create_system()


@pytest.fixture
def create_replicated_system(pytestconfig, tmp_path, endpoint, shf, enter_context):
    """Return a factory for a system on private servers. It skips unless it is given the `--topology`."""

    def create_with_topology(*topologies):
        if (topology := pytestconfig.getoption("topology")) not in topologies:
            pytest.skip(f"needs --topology {' or '.join(topologies)}")
        return SystemUnderTest(enter_context(Redis.create(tmp_path / "redis", topology)), endpoint, shf)

    return create_with_topology


@pytest.fixture
def open_broker(system):
    """Return a context manager that opens the Redis broker in this process, with the system's config."""

    @contextlib.asynccontextmanager
    async def open_with_config(*subscriptions, **overrides):
        system.configure(*subscriptions, **overrides)
        config = load_config(system.shf.config_path)
        async with asyncio.timeout(60), create_broker("redis", config) as broker:
            yield broker, *config.subscriptions

    return open_with_config


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if inspect.iscoroutinefunction(test):
        pyfuncitem.obj = lambda **fixtures: asyncio.run(test(**fixtures))
    return (yield)


def pytest_itemcollected(item):
    item.add_marker("redis")
