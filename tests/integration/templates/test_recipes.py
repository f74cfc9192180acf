"""Runs each config of docs/recipes.md, and the README's against real web frameworks."""

import gzip
import json
import re
import shlex
from compression import zstd

import pytest

from tests.harness import Response
from tests.harness.receivers import Receiver
from tests.packaging.commands import PROJECT_ROOT

RECIPES_TEXT = (PROJECT_ROOT / "docs/recipes.md").read_text()
RECIPES = dict(re.findall(r"^## (.+?)\n.*?```hocon\n(.*?)```", RECIPES_TEXT, re.MULTILINE | re.DOTALL))
ORDER = re.search(r"```json\n(.*)\n", RECIPES_TEXT)[1]
DECOMPRESSORS = {None: bytes, "gzip": gzip.decompress, "zstd": zstd.decompress}
# The method, the target and the JSON lines of the body. KEY stands for the message's key.
EXPECTED_REQUESTS = {
    "A JSON API": ("POST", "/orders", [json.loads(ORDER)]),
    "A REST resource": ("PUT", "/customers/c%2F7", [{"name": "Zoë", "lastOrder": 8812}]),
    "A chat webhook": ("POST", "/chat", [{"text": "Order 8812 from Zoë"}]),
    "Elasticsearch bulk": ("POST", "/orders/_bulk", [{"index": {"_id": "KEY"}}, json.loads(ORDER)]),
    "ClickHouse": (
        "POST",
        "/?query=INSERT%20INTO%20orders%20FORMAT%20JSONEachRow",
        [{"key": "KEY", "id": 8812, "amount": 250}],
    ),
}


@pytest.mark.parametrize("title", RECIPES)
def test_recipe_sends_the_expected_request(nats, endpoint, shf, title):
    origin = re.match(r"http://[^/]+", endpoint.url)[0]
    config = re.sub(r"https://[\w.]+", origin, RECIPES[title])
    shf.configure(f'{config}\nforwarder.nats.url = "{nats.servers[0].url}"')
    env = dict.fromkeys(re.findall(r"\$\{(\w+)}", config), "secret-value") | {
        "CHAT_WEBHOOK_URL": f"{origin}/chat"
    }
    endpoint.respond = Response(200, b'{"errors": false}')
    shf.run("publish", "orders", ORDER, env=env)

    shf.run("--drain", env=env)

    (request,) = endpoint.requests
    body = DECOMPRESSORS[request.headers.get("content-encoding")](request.body)
    lines = body.decode().replace(request.idempotency_key, "KEY").splitlines()
    assert (request.method, request.path, list(map(json.loads, lines))) == EXPECTED_REQUESTS[title]
    assert request.headers["content-type"].endswith("json")


@pytest.mark.parametrize("framework", ["fastapi", "express"])
def test_readme_quick_start_delivers_to_framework_on_its_defaults(
    nats, shf, tmp_path, enter_context, framework
):
    receiver = enter_context(Receiver(framework, tmp_path))
    readme = (PROJECT_ROOT / "README.md").read_text()
    config = re.search(r"```hocon\n(.*?)```", readme, re.DOTALL)[1]
    config = config.replace("nats://localhost:4222", nats.servers[0].url)
    shf.configure(config.replace("http://localhost:8080", receiver.origin))
    shf.run("publish", *shlex.split(re.search(r"shf publish -conf shf.conf (.*)", readme)[1]))

    shf.run("--drain")

    assert receiver.read_requests() == [{"id": 1}]
