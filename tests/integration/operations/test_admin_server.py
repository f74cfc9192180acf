"""The admin server's access control and listen address."""

import base64
import socket

import pytest

from shf.config import ConfigError, parse_config
from tests.integration.operations.support import get_cli_status, reload_config

TOKEN, NEXT_TOKEN = "0123456789abcdef-first", "0123456789abcdef-second"
PUBLIC_PATHS = ["/healthz", "/readyz", "/metrics"]
PROTECTED_PATHS = ["/", "/page.js", "/api/status", "/api/activity", "/api/failures", "/api/dead"]
POST_PATHS = ["/api/pause", "/api/resume", "/api/dead/snapshot", "/api/dead/replay", "/api/dead/delete"]


def get_status_codes(admin, paths, method="GET", **headers):
    query = {"subscription": "orders", "all": "true"}
    return {admin.client.request(method, path, params=query, headers=headers).status_code for path in paths}


def test_loopback_server_rejects_foreign_host_and_origin_and_get_on_post_routes(nats_system, create_admin):
    admin = create_admin(nats_system)
    nats_system.start()

    assert (
        get_status_codes(admin, PUBLIC_PATHS + PROTECTED_PATHS)
        == get_status_codes(admin, PROTECTED_PATHS, Host="localhost:9")
        == {200}
    )
    for host in "site.example", "127.0.0.1.site.example", "localhost.site.example:80", "[", "":
        assert get_status_codes(admin, PUBLIC_PATHS + PROTECTED_PATHS, Host=host) == {403}
    for origin in "http://site.example", "null", "http://127.0.0.1:1":
        assert (
            get_status_codes(admin, PROTECTED_PATHS, Origin=origin)
            == get_status_codes(admin, POST_PATHS, "POST", Origin=origin)
            == {403}
        )
    assert get_status_codes(admin, POST_PATHS) == {405}

    assert admin.get_status()["orders"]["paused"] is False
    assert get_status_codes(admin, POST_PATHS, "POST", Origin=admin.url) == {200}
    assert "frame-ancestors 'none'" in admin.get("/").headers["content-security-policy"]


def test_non_loopback_server_requires_token_except_for_health_and_metrics(nats_system, shf, create_admin):
    # 127.1 means 127.0.0.1, but shf does not treat it as loopback, so no port is exposed to the network.
    system, admin = nats_system, create_admin(nats_system, host="127.1")
    daemon = system.start()
    assert get_status_codes(admin, PUBLIC_PATHS, Host="pod.example") == {200}
    assert (
        get_status_codes(admin, PROTECTED_PATHS)
        == get_status_codes(admin, POST_PATHS, "POST", Authorization="Bearer")
        == {403}
    )

    for token in TOKEN, NEXT_TOKEN:
        system.forwarder["admin"]["token"] = token
        system.configure()
        reload_config(daemon)
        assert get_status_codes(admin, PROTECTED_PATHS, Authorization=f"Bearer {token}") == {200}

    basic_header = f"Basic {base64.b64encode(f'anyone:{NEXT_TOKEN}'.encode()).decode()}"
    assert (
        get_status_codes(admin, PUBLIC_PATHS)
        == get_status_codes(admin, PROTECTED_PATHS, Authorization=basic_header)
        == {200}
    )
    assert get_status_codes(
        admin, POST_PATHS, "POST", Authorization=basic_header, Origin="http://site.example"
    ) == {403}
    for invalid_header in (
        "",
        "Bearer",
        f"Bearer {TOKEN}",
        "Basic !",
        NEXT_TOKEN,
        b"Bearer \xff",
        b"Basic \xff",
    ):
        assert get_status_codes(admin, PROTECTED_PATHS, Authorization=invalid_header) == {401}
        assert get_status_codes(admin, POST_PATHS, "POST", Authorization=invalid_header) == {401}
    assert get_cli_status(shf)["orders"]["state"] == "idle"
    assert NEXT_TOKEN not in daemon.output + shf.run("check").output


def test_address_in_use_is_reported(nats_system, shf, enter_context):
    port = enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    nats_system.forwarder["admin"] = {"listen": f"127.0.0.1:{port}"}
    nats_system.configure()

    assert f"cannot listen on 127.0.0.1:{port}: address already in use" in shf.run(expect=1).stderr


def parse_admin_config(block):
    subscription = 'subscriptions = [{ subject = a, endpoint = "http://127.0.0.1:1/" }]'
    broker = 'nats.url = "nats://127.0.0.1:1"'
    return parse_config(f"forwarder {{ admin {{ {block} }}, {broker}, {subscription} }}").admin


@pytest.mark.parametrize(
    ("block", "expected_address"),
    [("", "127.0.0.1:8686"), ('listen = ":80"', "127.0.0.1:80"), ('listen = "[::]:80"', "[::1]:80")],
)
def test_listen_address_maps_to_client_url(block, expected_address):
    assert parse_admin_config(block).listen.url == f"http://{expected_address}"


@pytest.mark.parametrize("block", ["listen = 8686", 'listen = "a:70000"', "listen = [1]", "token = short"])
def test_invalid_address_or_short_token_is_config_error(block):
    with pytest.raises(ConfigError, match=rf"admin\.{block.split()[0]}: must be"):
        parse_admin_config(block)
