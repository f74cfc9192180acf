"""Processes on one host share the config in docs/scaling.md, each with its own admin address."""

import re

from tests.harness import get_free_port, wait_until
from tests.harness.runner import format_hocon
from tests.packaging.commands import PROJECT_ROOT

_ADMIN_BLOCK_PATTERN = re.compile(r"### Several processes on one host\n.*?```hocon\n(.*?)```", re.DOTALL)


def test_each_process_is_controlled_at_its_own_admin_address(nats, shf, endpoint):
    first_address, second_address = (f"127.0.0.1:{get_free_port()}" for _ in range(2))
    admin_block = _ADMIN_BLOCK_PATTERN.search((PROJECT_ROOT / "docs/scaling.md").read_text())[1]
    admin_block = admin_block.replace("127.0.0.1:8686", first_address)
    assert first_address in admin_block
    subject = nats.create_subject()
    config = nats.build_config() | {"subscriptions": [{"subject": subject, "endpoint": endpoint.url}]}
    shf.configure(f"forwarder {format_hocon(config)}\nforwarder {{\n{admin_block}}}")
    for process in [shf.start(), shf.start(env={"ADMIN_LISTEN": second_address})]:
        process.wait_for_log("forwarding")

    def get_state(address):
        return shf.run("status", "--json", "--admin", address).json_lines[0]["state"]

    shf.run("pause", subject, "--admin", first_address)
    wait_until(lambda: get_state(first_address) == "paused")
    nats.publish(subject, b"for the second process")

    wait_until(lambda: endpoint.delivered == [b"for the second process"])
    assert get_state(second_address) in ("idle", "running")
    assert f"cannot listen on {first_address}" in shf.run(expect=1).stderr
