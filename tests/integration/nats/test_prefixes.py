"""`inbox-prefix` under permissions, and `api-prefix` with another account's JetStream."""

import json

from tests.integration.nats.helpers import ADMIN, APP

ADMIN_LOGIN = {"user": "admin", "pass": ADMIN["password"]}


def build_accounts(*imported_subjects):
    """Return a config in which the account of APP imports JetStream from that of ADMIN."""
    exports = [{"service": "$JS.API.>", "response_type": "stream"}]
    exports += [{"service": subject} for subject in imported_subjects]
    imports = [{"service": {"account": "HUB", "subject": "$JS.API.>"}, "to": "JS.hub.API.>"}]
    imports += [{"service": {"account": "HUB", "subject": subject}} for subject in imported_subjects]
    accounts = {
        "HUB": {"jetstream": "enabled", "users": [ADMIN], "exports": exports},
        "APP": {"users": [APP], "imports": imports},
    }
    return f"accounts: {json.dumps(accounts)}"


def test_inbox_prefix_is_suggested_and_used_for_all_inboxes(create_system, shf, endpoint):
    users = [ADMIN, APP | {"permissions": {"subscribe": ["_INBOX_app.>", "_SHF.heartbeats.*"]}}]
    system = create_system(f"authorization {{ users: {json.dumps(users)} }}", login=ADMIN_LOGIN)
    system.forwarder["nats"] |= APP
    system.configure()
    assert "set nats.inbox-prefix" in shf.run("check", "--connect", expect=1).stderr

    system.forwarder["nats"]["inbox_prefix"] = "_INBOX_app"
    system.configure()
    system.start()

    endpoint.wait_for_delivery(system.publish([b"order"]))
    assert "a daemon is connected" in shf.run("seek", system.NAME, "--to", "first", "--yes", expect=1).stderr


def test_api_prefix_forwards_and_stores_dead_letters_in_other_account(create_system, shf, endpoint):
    system = create_system(build_accounts("$JS.ACK.>", "_SHF.>"), login=ADMIN_LOGIN)
    system.forwarder["nats"] |= APP | {"api_prefix": "JS.hub.API"}
    endpoint.respond = lambda request: {1: 500, 2: 400}.get(request.occurrence, 200)
    system.publish([b"order"])
    system.configure(dead_letter={"on_status": [400]})
    assert "the import of $JS.ACK.> cannot be checked" in shf.run("check", "--connect").stdout

    run = system.drain()
    assert [row["subject"] for row in system.list_dead_letters()] == [system.subject]
    system.run_dead_command("replay", "--all")
    system.drain()

    assert endpoint.delivered == [b"order"]
    assert not run.get_logs("cannot record attempts")
    assert system.unfinished_count == 0
    assert "OK: " in shf.run("check", "--connect").stdout

    server = system.broker.servers[0]
    server.config = build_accounts("$JS.ACK.>")
    server.restart()
    assert ".dead.record does not reach JetStream" in shf.run("check", "--connect", expect=1).stderr
