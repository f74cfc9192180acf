"""Helpers that configure and use a request queue on a `SystemUnderTest`."""

import json


def configure_queue(system, *other_subscriptions, keep_responses=None, **overrides):
    requests_config = {"allow_urls": [system.endpoint.url], "keep_responses": keep_responses}
    subscription = system.build_subscription(endpoint=None, requests=requests_config, **overrides)
    system.configure(subscription, *other_subscriptions)


def run_queue_command(system, command, *arguments, **options):
    return system.shf.run("queue", command, system.NAME, *arguments, **options)


def list_request_names(system):
    return [row["name"] for row in run_queue_command(system, "list", "--json").json_lines]


def publish_requests(system, *names, **fields):
    """Publish a request for each of `names` directly to the broker, which reserves no name."""
    requests = [{"name": name, "url": f"{system.endpoint.url}/{name}"} | fields for name in names]
    system.publish([json.dumps(request).encode() for request in requests])


def get_request_paths(endpoint):
    return [request.path.removeprefix("/hook/") for request in endpoint.requests]
