"""Drives shf until its broker holds every kind of stored state. The recorder and the tests share it."""

import json
import shlex
from datetime import UTC, datetime

from tests.contract.golden.files import abbreviate_strings, decode_bytes
from tests.harness import HANG, Response, wait_until

# The retention of everything that can expire, so that the fixtures do not.
RETENTION = "36500d"
RETRY_DELAY = 60
# A stored URL cannot contain the endpoint's random port, so the endpoint is this origin's HTTP proxy.
REQUEST_ORIGIN = "http://api.test"
REQUEST_TOKEN = "example-token"
RESPONSE_BODY = f"created for {REQUEST_TOKEN}".encode()
# Has punctuation and exceeds 40 characters, to cover the slug in the storage ID.
INVOICES = "eu.invoices.with-a-name-that-is-truncated-in-the-slug"
REPLAY_ORDERS_COMMAND = "dead replay orders --status 400"
RECORDED_REQUEST_HEADERS = (
    "idempotency-key",
    "shf-attempt",
    "stan-subject",
    "stan-sequence",
    "stan-timestamp",
    "trace",
    "authorization",
)

SUBSCRIPTIONS = {
    "orders": {"subject": "orders", "headers": ["Trace"], "dead-letter": {"on-status": [400, 422]}},
    "calls": {
        "subject": "calls",
        "endpoint": None,
        "requests": {"allow-urls": [REQUEST_ORIGIN], "keep-responses": RETENTION},
        "dead-letter": {"on-status": [400]},
    },
    # Ordered, and stopped cleanly. The braces are a Redis hash tag.
    INVOICES: {
        "subject": "invoices.{eu}",
        "ordering": "strict",
        "durable-name": "billing",
        "queue-group": "europe",
        "retry": {"schedule": [f"{RETRY_DELAY}s"]},
    },
    # Ordered, and killed while it holds the leader lease.
    "ledger": {"subject": "ledger", "ordering": "strict", "lease": "1s", "timeout": "1m"},
    # Killed while a retry is in flight.
    "emails": {"subject": "emails", "lease": "1s", "timeout": "1m"},
}


class Deployment:
    """Runs shf commands on `broker`, each with a config of only the subscriptions that it names."""

    def __init__(self, broker, endpoint, shf):
        self.broker = broker
        self.endpoint = endpoint
        self.shf = shf
        self.keep_delivered = RETENTION

    def start_command(self, names, *arguments, **overrides):
        """Start `shf ARGUMENTS` with the subscriptions `names`, and `overrides` applied to each."""
        defaults = {
            "endpoint": self.endpoint.url,
            "rate-limit": "none",
            "retry": {"schedule": ["100ms", f"{RETRY_DELAY}s"], "jitter": 0},
        }
        overrides = {key.replace("_", "-"): value for key, value in overrides.items()}
        subscriptions = [{"name": name} | defaults | SUBSCRIPTIONS[name] | overrides for name in names]
        forwarder = self.broker.build_config() | {"subscriptions": subscriptions}
        if self.broker.name == "nats":
            forwarder["nats"]["create-stream"] = {"keep-delivered": self.keep_delivered}
        environment = {
            "CONFIG": json.dumps({"forwarder": forwarder}),
            "HTTP_PROXY": self.endpoint.url.removesuffix("/hook"),
        }
        return self.shf.start(*arguments, env=environment)

    def run_commands(self, names, *commands, exit_code=0):
        """Run `commands`, each a string of shell words, concurrently. Return the finished processes."""
        processes = [self.start_command(names, *shlex.split(command)) for command in commands]
        for process in processes:
            assert process.wait() == exit_code, process.format_report()
        return processes

    def start_daemon(self, *names, **overrides):
        daemon = self.start_command(names, **overrides)
        daemon.wait_for_log("forwarding", count=len(names))
        return daemon

    def publish_message(self, name, label):
        """Publish a message whose first line is `label` to the subscription `name`."""
        subject = SUBSCRIPTIONS[name]["subject"]
        body, headers = label.encode() + b"\nnot UTF-8: \xff\x00", {"Trace": f"trace-{label}"}
        if label.startswith("large") and self.broker.name == "nats":
            body += b"".join(b"%04d " % index for index in range(790))  # three chunks
        if self.broker.name != "rabbitmq":
            self.broker.publish(subject, body, headers)
            return
        if label.startswith("large"):
            headers["Padding"] = "é" * 25_000  # exceeds one AMQP frame as JSON, so it is compressed
        # The timestamp is optional in AMQP, so `published` is stored both as a number and as null.
        timestamp = datetime(2026, 1, 1, tzinfo=UTC) if label in ("retry", "dead") else None
        self.broker.publish_many(subject, [body], headers, message_id=label, timestamp=timestamp)

    def publish_request(self, name):
        """Queue a request as another program would, without reserving `name`."""
        self.broker.publish("calls", json.dumps({"name": name, "url": f"{REQUEST_ORIGIN}/{name}"}).encode())

    def get_labels(self):
        """Return the label of each request that the endpoint has received, in order."""
        return [get_label(request) for request in self.endpoint.requests]

    def wait_for_label(self, label, count=1):
        wait_until(
            lambda: self.get_labels().count(label) >= count, f"{count} x {label}", state=self.get_labels
        )

    def get_last_requests(self):
        """Return the last request that the endpoint received for each label."""
        return {
            get_label(request): {
                "body": abbreviate_strings(decode_bytes(request.body)),
                **{name: request.headers.get(name) for name in RECORDED_REQUEST_HEADERS},
            }
            for request in self.endpoint.requests
        }

    def read_dead_letters(self):
        (output,) = self.run_commands(["orders"], "dead show orders --all --json")
        return {dead_letter["id"]: abbreviate_strings(dead_letter) for dead_letter in output.json_lines}

    def read_request_queue(self):
        """Return the queued requests by name, and the stored response of call-finished."""
        listing, response, payload = self.run_commands(
            ["calls"],
            "queue list calls --json",
            "queue response calls call-finished --json",
            "queue response calls call-finished --payload",
        )
        requests = {request["name"]: request for request in listing.json_lines}
        return requests, response.json_lines[0] | {"payload": payload.stdout}


def build_add_command(name):
    header = f"Authorization: Bearer {REQUEST_TOKEN}"
    return f"queue add calls {REQUEST_ORIGIN}/{name} --name {name} -H '{header}' --form sku=A1"


def get_label(request):
    if request.path.startswith(REQUEST_ORIGIN):
        return request.path.rpartition("/")[2]
    return request.body.partition(b"\n")[0].decode()


def choose_response(request):
    match get_label(request):
        case "dead" | "large-dead":
            return Response(422, b"invalid order \xfe")
        case "replay" | "large-replay" | "call-replay" | "call-replay-deleted":
            return 400
        case "retry" | "call-retry" | "invoice-1":
            return 500
        case "email":
            return 500 if request.occurrence == 1 else HANG
        case "ledger-1":
            return HANG
    return Response(201, RESPONSE_BODY)


def write_state(deployment):
    """Run the scenario. No shf process is left running."""
    deployment.endpoint.respond = choose_response
    if deployment.broker.name == "rabbitmq":  # has no request queue and no ordering
        daemon = deployment.start_daemon("orders")
        _process_orders(deployment, daemon)
        daemon.stop()
        deployment.run_commands(["orders"], REPLAY_ORDERS_COMMAND)
    else:
        _run_all_subscriptions(deployment)
    deployment.publish_message("orders", "unsent")


def _run_all_subscriptions(deployment):
    crashing_daemon = deployment.start_command(["ledger", "emails"])
    daemon = deployment.start_daemon("orders", "calls", INVOICES)
    _process_orders(deployment, daemon)
    _process_requests(deployment, daemon)
    deployment.publish_message(INVOICES, "invoice-1")
    deployment.wait_for_label("invoice-1")
    daemon.stop()
    deployment.publish_message(INVOICES, "invoice-2")
    _crash_during_requests(deployment, crashing_daemon)

    deployment.publish_request("call-deleted")
    deployment.run_commands(
        ["orders", "calls"],
        REPLAY_ORDERS_COMMAND,
        "dead replay calls --all",
        "queue delete calls call-deleted --yes",
        build_add_command("call-unsent"),
    )
    deployment.run_commands(["calls"], "queue delete calls call-replay-deleted --yes")


def _process_orders(deployment, daemon):
    if deployment.broker.name == "redis":
        # An entry that is trimmed before shf reads it sets the `trimmed` field.
        with deployment.broker.client.pipeline() as transaction:
            transaction.xadd("orders", {"data": "trimmed"}).xtrim("orders", 0, approximate=False).execute()
    for label in "delivered", "retry", "dead", "large-dead", "replay", "large-replay", "delivered-later":
        deployment.publish_message("orders", label)
        deployment.wait_for_label(label)
    deployment.wait_for_label("retry", count=2)
    daemon.wait_for_log("dead letter", count=4, subscription="orders")


def _process_requests(deployment, daemon):
    for name in "call-retry", "call-replay", "call-replay-deleted":
        deployment.publish_request(name)
        deployment.wait_for_label(name)
    # After the unacked call-retry, so that on NATS only the `finished` marker shows that it has completed.
    deployment.run_commands(["calls"], build_add_command("call-finished"))
    deployment.wait_for_label("call-finished")
    deployment.wait_for_label("call-retry", count=2)
    daemon.wait_for_log("dead letter", count=2, subscription="calls")


def _crash_during_requests(deployment, daemon):
    daemon.wait_for_log("forwarding", count=2)
    deployment.publish_message("ledger", "ledger-1")
    deployment.publish_message("emails", "email")
    deployment.wait_for_label("ledger-1")
    deployment.wait_for_label("email", count=2)
    daemon.kill()
    deployment.publish_message("ledger", "ledger-2")
