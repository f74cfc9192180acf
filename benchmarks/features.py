"""Scenarios that measure the effect of optional features on throughput."""

import base64
import json
import statistics

from benchmarks.comparison import compare_with_baseline, run_interleaved, summarize_rounds
from benchmarks.implementations import SHF, Implementation, build_module_command, configure_shf
from benchmarks.scenarios import register_scenario

SECRET = "whsec_" + base64.b64encode(bytes(32)).decode()


@register_scenario("signing")
def run_signing(runner):
    """512-byte messages, unsigned and signed."""
    cases = {"no": (SHF, {}), "yes": (SHF, {"signing_secrets": [SECRET]})}
    with runner.open_backlog() as backlog:
        backlog.add(runner.scale_backlog(150_000))
        yield from run_interleaved(runner, backlog, "signed", cases)


@register_scenario("modes")
def run_modes(runner):
    """The other delivery modes compared with the default. The endpoint responds with a small JSON body."""
    with runner.open_backlog() as backlog:
        backlog.add(runner.scale_backlog(100_000))
        cases = {
            "ack": (SHF, {}),
            "fire-forget": (SHF, {"strategy": "fire-forget"}),
            "cloudevents": (SHF, {"cloudevents": True}),
            "replies": (SHF, {"reply_subject": backlog.broker.create_subject()}),
        }
        yield from run_interleaved(runner, backlog, "mode", cases, round_count=3, path="/json")


@register_scenario("request-queue")
def run_request_queue(runner):
    """Queued requests compared with the same bytes posted as messages. NATS and Redis."""
    url = runner.endpoint.get_url("/json")

    def configure_request_queue(backlog, _url, directory, **requests):
        return configure_shf(backlog, None, directory, requests={"allow_urls": [url], **requests})

    request_queue = Implementation("shf", configure_request_queue)
    request = json.dumps({"name": "order", "url": url, "body": "x" * 450}).encode()
    cases = {
        "messages": (SHF, {}),
        "requests": (request_queue, {"keep_responses": "none"}),
        "requests, responses stored": (request_queue, {}),
    }

    def measure_case(implementation, options):
        # A new backlog, because the request index records completed requests.
        with runner.open_backlog() as backlog:
            backlog.add(runner.scale_backlog(60_000), create_payload=lambda _: request)
            return runner.measure_throughput(implementation, backlog, "/json", **options)

    yield from summarize_rounds(
        "input", cases, [[measure_case(*case) for case in cases.values()] for _ in runner.get_rounds(3)]
    )


@register_scenario("batches")
def run_batches(runner):
    """Batches of 100 JSON messages of 512 bytes, compared with the baseline's one message per request."""
    cases = {
        "one per request": (runner.implementations[0], {}),
        "shf, batches": (SHF, {"batch": {"max_messages": 100}}),
    }
    with runner.open_backlog() as backlog:
        backlog.add(runner.scale_backlog(500_000), create_payload=_create_order_payload)
        yield from run_interleaved(runner, backlog, "forwarder", cases)


@register_scenario("templates")
def run_templates(runner):
    """A filter with a templated URL and body, and a filter that drops 99%, compared with the baseline."""
    templates = {
        "filter": "json.id > 100",
        "endpoint": runner.endpoint.get_url("/ok") + "?customer={{ json.customer }}",
        "body": {"text": "Order {{ json.id }} paid", "items": "{{ json.items }}", "note": "{{ json.note }}"},
    }
    cases = {
        "shf, templates": (SHF, templates),
        "shf, 99% filtered": (SHF, {"filter": "json.id > 100 and sequence % 100 == 0"}),
    }
    for size, count in (512, 250_000), (100_000, 10_000):
        with runner.open_backlog() as backlog:
            backlog.add(runner.scale_backlog(count), size, create_payload=_create_order_payload)
            for row in compare_with_baseline(runner, backlog, cases, seconds=2):
                yield {"bytes": size} | row


@register_scenario("tls")
def run_tls(runner):
    """HTTP/1.1 and HTTP/2 over TLS. NATS only."""
    with runner.open_backlog() as backlog:
        backlog.add(runner.scale_backlog(150_000))
        for protocol in "1.1", "2":
            for row in compare_with_baseline(
                runner, backlog, tls={"ca_file": runner.endpoint.ca_file}, http2=protocol == "2"
            ):
                yield {"HTTP": protocol} | row


@register_scenario("http-clients")
def run_http_clients(runner):
    """Each HTTP client without a broker, compared with the complete baseline forwarder."""

    def measure_client(client):
        command = [
            *build_module_command("http_client_baseline"),
            client,
            runner.endpoint.get_url("/ok"),
            3,
        ]
        with runner.spawn_process(command) as process:
            process.wait_for_exit()
        return float(process.stdout_path.read_text())

    with runner.open_backlog() as backlog:
        backlog.add(runner.scale_backlog(150_000))
        rounds = [
            [
                runner.measure_throughput(runner.baseline, backlog).messages_per_second,
                measure_client("shf"),
                measure_client("httpx"),
            ]
            for _ in runner.get_rounds(3)
        ]
    for index, name in enumerate(["baseline", "shf's transport alone", "httpx alone"]):
        yield {
            "loop": name,
            "requests/s": statistics.median(rates[index] for rates in rounds),
            "ratio": statistics.median(rates[index] / rates[0] for rates in rounds),
        }


def _create_order_payload(size):
    items = [{"sku": f"sku-{index}", "quantity": index, "price": 9.5} for index in range(3)]
    order = {"id": 1234567, "customer": "acme", "paid": True, "items": items, "note": ""}
    return json.dumps(order | {"note": "x" * (size - len(json.dumps(order)))}).encode()
