"""Fixtures for the harness. Each test is marked with the broker that it uses: `-m nats`, `-m "not nats"`.

A test marked `worker_policy` is independent of the broker, and runs only on NATS without `--all-brokers`.
One marked `topology(NAME)` runs only with `--topology NAME`. One marked `new_interpreter` executes `shf`
instead of forking it from a process that has imported its modules; `--no-fork` does that for every test.

`--tier core` omits the tests marked `slow`, and runs only those marked `every_broker` on Redis and RabbitMQ.
`--tier extended` is the rest.
"""

import contextlib
import gc
import zlib

import pytest

from tests.harness import BROKERS, TOPOLOGIES, Endpoint, JetStream, Shf, SystemUnderTest
from tests.harness.fork_client import ForkServer

# Under `--dist loadgroup`, only this many workers start a RabbitMQ node, which takes seconds.
MAX_RABBITMQ_NODE_COUNT = 3


def pytest_addoption(parser):
    parser.addoption("--all-brokers", action="store_true", help="run worker_policy tests on every broker")
    parser.addoption("--no-fork", action="store_true", help="start every shf in a new interpreter")
    parser.addoption("--tier", choices=["core", "extended", "all"], default="all")
    parser.addoption("--topology", choices=TOPOLOGIES, default="single", help="of the shared brokers")


def pytest_configure(config):
    config.addinivalue_line("markers", "worker_policy: tests the worker, independently of the broker")
    config.addinivalue_line("markers", "topology(name): needs the shared broker to have this topology")
    config.addinivalue_line("markers", "new_interpreter: depends on shf's imports, or on its start-up")
    config.addinivalue_line("markers", "slow: is not in the core tier")
    config.addinivalue_line("markers", "every_broker: is in the core tier on every broker")
    for name in BROKERS:
        config.addinivalue_line("markers", f"{name}: runs against a real {name} server")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    needs_one_node = config.getoption("topology") != "single" or config.getoption("tier") == "core"
    group_count = 1 if needs_one_node else MAX_RABBITMQ_NODE_COUNT
    for item in items:
        if "nats" in getattr(item, "fixturenames", ()):
            item.add_marker("nats")
        if kind := _get_broker_kind(item):
            item.add_marker(kind)
        if item.get_closest_marker("rabbitmq"):
            node_index = zlib.crc32(item.name.encode()) % group_count
            item.add_marker(pytest.mark.xdist_group(f"node{node_index}"))
    config.hook.pytest_deselected(items=list(filter(_is_deselected, items)))
    items[:] = [item for item in items if not _is_deselected(item)]


def pytest_collection_finish():
    # As in shf itself. Frequent collections would take much of a simulation's time.
    gc.set_threshold(20_000)


def _get_broker_kind(item):
    return item.callspec.params.get("broker_kind") if hasattr(item, "callspec") else None


def _get_tier(item):
    has_other_broker = item.get_closest_marker("redis") or item.get_closest_marker("rabbitmq")
    is_extended = item.get_closest_marker("slow") or (
        has_other_broker and not item.get_closest_marker("every_broker")
    )
    return "extended" if is_extended else "core"


def _is_deselected(item):
    if item.config.getoption("tier") not in ("all", _get_tier(item)):
        return True
    if (marker := item.get_closest_marker("topology")) and item.config.getoption(
        "topology"
    ) not in marker.args:
        return True
    is_redundant = item.get_closest_marker("worker_policy") and _get_broker_kind(item) not in (None, "nats")
    return is_redundant and not item.config.getoption("all_brokers")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (shf := getattr(item, "funcargs", {}).get("shf")):
        report.sections.append(("shf", shf.format_report()))
    return report


@pytest.fixture
def enter_context():
    """A function that enters a context manager, and exits it at the end of the test."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture(scope="session")
def shared_brokers(tmp_path_factory, pytestconfig):
    """A function that returns the xdist worker's broker of a kind. Reused, as some take seconds to start."""
    with contextlib.ExitStack() as stack:
        brokers_by_kind = {}

        def get_broker(kind):
            if kind not in brokers_by_kind:
                brokers_by_kind[kind] = stack.enter_context(
                    BROKERS[kind].create(tmp_path_factory.mktemp(kind), pytestconfig.getoption("topology"))
                )
            brokers_by_kind[kind].start()  # an earlier test may have stopped it
            brokers_by_kind[kind].delete_stale_state()
            return brokers_by_kind[kind]

        yield get_broker


@pytest.fixture(params=list(BROKERS))
def broker_kind(request):
    return request.param


@pytest.fixture
def broker(broker_kind, shared_brokers):
    """A broker, parametrized by kind. A test may stop or restart it."""
    return shared_brokers(broker_kind)


@pytest.fixture
def nats(tmp_path):
    """An empty JetStream server for this test only."""
    with JetStream.create(tmp_path / "nats") as server:
        yield server


@pytest.fixture
def endpoint():
    with Endpoint() as server:
        yield server


@pytest.fixture(scope="session")
def fork_server():
    with ForkServer() as server:
        yield server


@pytest.fixture
def shf(tmp_path, request):
    is_forked = not (
        request.config.getoption("no_fork") or request.node.get_closest_marker("new_interpreter")
    )
    with Shf(tmp_path / "shf", request.getfixturevalue("fork_server") if is_forked else None) as runner:
        yield runner


@pytest.fixture
def system(broker, endpoint, shf):
    return SystemUnderTest(broker, endpoint, shf)
