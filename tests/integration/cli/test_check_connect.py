"""`shf check --connect`."""

import asyncio
from types import SimpleNamespace

import pytest

from shf.cli.bootstrap import open_brokers
from shf.core.concurrency import AsyncResource
from tests.harness import SystemUnderTest, generate_payloads, get_free_port


def test_check_connect_reports_backlog_before_and_after_first_run(system):
    system.configure()
    system.publish(generate_payloads(7))
    assert " 7 messages" in system.shf.run("check", "--connect").stdout
    system.drain()
    system.publish(generate_payloads(2))
    report = system.shf.run("check", "--connect").stdout
    assert "an existing consumer position" in report
    assert "2 messages left" in report
    assert report.splitlines()[-1].startswith("OK: 1 subscription can run")


def test_check_connect_creates_no_stream_or_consumer(nats, endpoint, shf):
    system = SystemUnderTest(nats, endpoint, shf)
    system.configure(
        system.build_subscription(retry={"max_attempts": 2}),
        system.build_subscription(name="new", subject="without-stream"),
    )
    assert shf.run("check", "--connect").stdout.count("a new consumer position") == 2
    (stream,) = nats.list_streams()
    assert nats.list_consumers(stream) == []


def test_check_connect_exits_with_1_and_cause_if_broker_is_down(system):
    system.forwarder = system.broker.build_config(ports=[get_free_port()])
    system.configure()
    *causes, verdict = system.shf.run("check", "--connect", expect=1).stderr.splitlines()
    assert "connection refused" in causes[-1]
    assert verdict == "Failed: 1 of 1 subscription cannot run as configured."


def test_open_brokers_closes_every_broker_after_exception(monkeypatch):
    closed_kinds = []

    class FakeBroker(AsyncResource):
        def __init__(self, kind, _config):
            self._kind = kind

        async def aclose(self):
            closed_kinds.append(self._kind)

    async def fail_with_open_brokers():
        subscriptions = [SimpleNamespace(broker=kind) for kind in ("nats", "redis", "nats")]
        async with open_brokers(None, subscriptions):
            raise RuntimeError

    monkeypatch.setattr("shf.cli.bootstrap.create_broker", FakeBroker)
    with pytest.raises(RuntimeError):
        asyncio.run(fail_with_open_brokers())

    assert sorted(closed_kinds) == ["nats", "redis"]
