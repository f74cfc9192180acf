"""Runs the real daemon with a temporary broker, a sample endpoint and a publisher, in one process."""

import asyncio
import itertools
import json
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from shf.brokers import create_broker
from shf.brokers.base import Broker
from shf.config import SubscriptionConfig, load_config
from shf.core.concurrency import race
from shf.core.selection import MessageFilter
from shf.daemon.app import Daemon
from shf.daemon.embedded_nats import EmbeddedServer
from shf.dead_letters.service import DeadLetterService
from shf.demo.sample_endpoint import SampleEndpoint
from shf.request_queue.dead_letters import QueuedRequestRedactor

CONFIG_TEMPLATE = """\
forwarder {{
  nats.url = "nats://127.0.0.1:{nats_port}"
  admin.listen = "127.0.0.1:{admin_port}"
  subscriptions = [{{
    subject = orders
    endpoint = "{endpoint_url}"
    retry {{ initial = 500ms, max-attempts = 5 }}
    dead-letter.on-status = [422]
  }}]
}}
"""
ORDER_INTERVAL = 0.7
# Both are by order number. JPY is never added, which leaves a dead letter to inspect.
UNSUPPORTED_CURRENCIES = {5: "CHF", 15: "SEK", 25: "JPY"}
ADDED_CURRENCIES = {8: "CHF", 18: "SEK"}


async def run_demo(duration: float | None, print_line: Callable[[str], None]) -> int:
    """Run for `duration` seconds or until a signal, and return the exit code."""
    endpoint = SampleEndpoint(print_line)
    with tempfile.TemporaryDirectory(prefix="shf-demo-") as directory, endpoint.run_server() as endpoint_url:
        config_path = Path(directory, "demo.conf")
        nats_port, admin_port = _get_two_free_ports()
        text = CONFIG_TEMPLATE.format(nats_port=nats_port, admin_port=admin_port, endpoint_url=endpoint_url)
        await asyncio.to_thread(config_path.write_text, text)
        config = load_config(config_path)
        print_line(f"An order is published every {ORDER_INTERVAL}s, and shf posts it to a sample endpoint:")
        print_line(f"\n{text}")
        print_line(f"Watch it in a browser:  http://127.0.0.1:{admin_port}/")
        print_line(f"Or in another terminal:  {sys.executable} -m shf status --watch -conf {config_path}")
        print_line("Ctrl-C stops the demo.\n")
        async with (
            EmbeddedServer(config.nats, Path(directory, "nats")) as server,
            create_broker("nats", config) as broker,
        ):
            daemon = Daemon(config, config_path)
            if duration is not None:
                asyncio.get_running_loop().call_later(duration, daemon.stop, "--seconds has elapsed")
            publisher = _publish_sample_orders(broker, config.subscriptions[0], endpoint, print_line)
            # SIGHUP means that the terminal was closed, so the demo stops and deletes its directory.
            await race([daemon.run(reload_on_sighup=False), server.monitor_process(), publisher])
        return daemon.exit_code


async def _publish_sample_orders(
    broker: Broker,
    subscription: SubscriptionConfig,
    endpoint: SampleEndpoint,
    print_line: Callable[[str], None],
) -> None:
    for order_number in itertools.count(1):
        await asyncio.sleep(ORDER_INTERVAL)
        order = {"number": order_number, "currency": UNSUPPORTED_CURRENCIES.get(order_number, "EUR")}
        headers = [("Content-Type", "application/json")]
        await broker.publish(subscription, None, headers, [json.dumps(order).encode()])
        if currency := ADDED_CURRENCIES.get(order_number):
            endpoint.supported_currencies.add(currency)
            print_line(f"demo: the endpoint now supports {currency}; running: shf dead replay orders --all")
            await _replay_all(broker, subscription)


async def _replay_all(broker: Broker, subscription: SubscriptionConfig) -> None:
    service = DeadLetterService(broker, subscription, QueuedRequestRedactor())
    await service.apply_action("replay", MessageFilter(select_all=True))


def _get_two_free_ports() -> tuple[int, int]:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]
