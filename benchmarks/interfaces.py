"""Scenarios for the Python client, the admin API and `shf check`."""

import asyncio
import json
import time
from urllib.request import urlopen

from benchmarks.implementations import SHF, SUBSCRIPTION_NAME, configure_shf, write_shf_config
from benchmarks.scenarios import register_scenario
from shf import AsyncRequestQueue, RequestQueue
from tests.harness import get_free_port

ADD_COUNT = 1000
ADD_CONCURRENCY = 50


@register_scenario("python-client")
def run_python_client(runner):
    """Adding 1,000 requests, and listing and clearing 100,000, on the broker's core. NATS and Redis."""
    url, config_path = runner.endpoint.get_url("/ok"), runner.directory / "shf.conf"

    async def add_concurrently():
        async with AsyncRequestQueue(config_path, SUBSCRIPTION_NAME) as queue:
            for _ in range(ADD_COUNT // ADD_CONCURRENCY):
                await asyncio.gather(*[queue.add(url, body="x" * 450) for _ in range(ADD_CONCURRENCY)])

    with runner.open_backlog() as backlog:
        configure_shf(backlog, None, runner.directory, requests={"allow_urls": [url]})
        with RequestQueue(config_path, SUBSCRIPTION_NAME) as queue:
            queue.add(url)
            yield _time_call("add", lambda: [queue.add(url, body="x" * 450) for _ in range(ADD_COUNT)])
            yield _time_call(f"add, {ADD_CONCURRENCY} at a time", lambda: asyncio.run(add_concurrently()))
            request = json.dumps({"url": url, "body": "x" * 450}).encode()
            backlog.add(runner.scale_count(100_000) - 2 * ADD_COUNT - 1, create_payload=lambda _: request)
            yield _time_call("list_requests", queue.list_requests)
            yield _time_call("clear", queue.clear)


@register_scenario("api")
def run_api(runner):
    """The admin API with 100,000 dead letters, or 20,000 on RabbitMQ."""
    address = f"127.0.0.1:{get_free_port()}"
    options = {"dead_letter": {"on_status": [422]}, "admin": {"listen": address}}
    with runner.open_backlog() as backlog:
        backlog.add(runner.scale_backlog(100_000))
        with runner.start_forwarder(SHF, backlog, "/reject", **options) as daemon:
            daemon.wait_until(lambda: backlog.count_acked() == backlog.message_count)
            for path in "/api/status", "/api/dead", "/api/dead/count":
                url = f"http://{address}{path}?subscription={SUBSCRIPTION_NAME}"
                yield _time_call(path, lambda url=url: urlopen(url).read())


@register_scenario("reply-chain")
def run_reply_chain(runner):
    """`shf check` for subscriptions whose replies form a chain, and for the same without replies."""
    url = runner.endpoint.get_url("/ok")
    for count in 300, 3000:
        row = {"subscriptions": count}
        for label, has_replies in ("without replies, s", False), ("as a chain, s", True):
            subscriptions = [
                {
                    "subject": f"s{index}",
                    "endpoint": url,
                    "reply_subject": f"s{index + 1}" if has_replies else None,
                }
                for index in range(count)
            ]
            write_shf_config(runner.directory, {"subscriptions": subscriptions})
            row[label] = runner.measure_command("check").seconds
        yield row


def _time_call(name, function):
    start_time = time.monotonic()
    function()
    return {"call": name, "s": time.monotonic() - start_time}
