"""Connecting: several URLs, every authentication method, TLS, WebSocket, and JetStream domains."""

import asyncio
import ssl
import sys

import pytest

from shf.brokers.errors import NonRetryableBrokerError
from shf.brokers.nats.connection_manager import ConnectionManager
from shf.config import NatsConfig
from tests.harness import JetStream, NatsServer, SystemUnderTest, create_test_ca, get_free_port, wait_until
from tests.integration.nats.helpers import requires_2_10
from tests.integration.nats.operator_mode import Key, Operator

SECRET = "s3cret-9d27c1"
PASSWORD_SERVER_CONFIG = f'authorization {{ user: app, password: "{SECRET}" }}'
PASSWORD_LOGIN = {"user": "app", "pass": SECRET}


def assert_forwards(system, *, secret=SECRET, **nats_config):
    system.forwarder["nats"] |= nats_config
    system.forwarder["log"] = {"level": "debug"}
    system.publish([b"order"])

    run = system.drain()

    assert system.endpoint.bodies == [b"order"]
    assert secret not in run.output


def test_connects_to_only_running_server_among_several_urls(nats, system):
    assert_forwards(system, **nats.build_config([get_free_port(), nats.ports[0], get_free_port()])["nats"])


def test_authenticates_with_user_and_password(create_system):
    assert_forwards(create_system(PASSWORD_SERVER_CONFIG, login=PASSWORD_LOGIN), user="app", password=SECRET)


def test_authenticates_with_user_and_password_in_url(create_system):
    system = create_system(PASSWORD_SERVER_CONFIG, login=PASSWORD_LOGIN)

    assert_forwards(system, url=system.broker.servers[0].url.replace("//", f"//app:{SECRET}@"))


def test_authenticates_with_token(create_system):
    assert_forwards(
        create_system(f'authorization {{ token: "{SECRET}" }}', login={"auth_token": SECRET}), token=SECRET
    )


def test_authenticates_with_nkey(create_system, tmp_path):
    key = Key()
    (tmp_path / "user.nk").write_text(f"{key.seed}\n")
    system = create_system(
        f"authorization {{ users: [{{ nkey: {key.public} }}] }}",
        login=lambda info: {"nkey": key.public, "sig": key.sign(info["nonce"])},
    )

    assert_forwards(system, nkey_seed_file=tmp_path / "user.nk", secret=key.seed)


@pytest.mark.parametrize("config_key", ["nkey_seed_file", "credentials_file"])
@pytest.mark.parametrize("seed_length", [8, 56])
def test_truncated_seed_exits_with_invalid_seed_error(create_system, shf, tmp_path, config_key, seed_length):
    operator = Operator()
    seed = operator.user.seed
    text = operator.credentials_file if config_key == "credentials_file" else seed
    (tmp_path / "secret").write_text(text.replace(seed, seed[:seed_length]))
    system = create_system(operator.server_config, login=operator.build_login)
    system.forwarder["nats"] |= {config_key: tmp_path / "secret"}
    system.configure()

    run = shf.run(expect=1)

    assert "not a valid nkey seed" in run.get_logs("cannot attach")[0]["cause"]
    assert seed[:seed_length] not in run.output


def test_authenticates_with_credentials_file(create_system, tmp_path):
    operator = Operator()
    (tmp_path / "user.creds").write_text(operator.credentials_file)
    system = create_system(operator.server_config, login=operator.build_login)

    assert_forwards(system, credentials_file=tmp_path / "user.creds", secret=operator.user.seed)


def test_rejected_credentials_exit_with_error_that_names_auth_method(create_system, shf):
    system = create_system(PASSWORD_SERVER_CONFIG, login=PASSWORD_LOGIN)
    system.forwarder["nats"] |= {"user": "app", "password": "wrong-4be1f0"}
    system.configure()

    run = shf.run(expect=1)

    assert "password" in run.get_logs("cannot attach")[0]["cause"]
    assert "wrong-4be1f0" not in run.output


@pytest.fixture
def server_tls(tmp_path):
    """Return a server's TLS keys and a client's context. Writes ca.pem, client.pem and client.key."""
    ca = create_test_ca()
    client = ca.issue_cert("shf")
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name, certificate in {"server": ca.issue_cert("127.0.0.1"), "client": client}.items():
        certificate.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.pem")
        certificate.private_key_pem.write_to_path(tmp_path / f"{name}.key")
    context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    client.configure_cert(context)
    files = (
        f'cert_file: "{tmp_path}/server.pem", key_file: "{tmp_path}/server.key", ca_file: "{tmp_path}/ca.pem"'
    )
    return files, context


@pytest.fixture
def create_tls_system(create_system, server_tls):
    files, context = server_tls
    return lambda mutual: create_system(f"tls {{ {files}, verify: {str(mutual).lower()} }}", tls=context)


def test_connects_with_tls(create_tls_system, tmp_path):
    assert_forwards(create_tls_system(mutual=False), tls={"ca_file": tmp_path / "ca.pem"})


def test_tls_required_only_by_server_uses_system_ca_store(create_tls_system, shf, tmp_path):
    system = create_tls_system(mutual=False)
    system.configure()

    shf.start(env={"SSL_CERT_FILE": str(tmp_path / "ca.pem")}).wait_for_log("forwarding")


def test_connects_with_mutual_tls(create_tls_system, tmp_path):
    files = {"ca_file": "ca.pem", "cert_file": "client.pem", "key_file": "client.key"}

    assert_forwards(create_tls_system(mutual=True), tls={key: tmp_path / name for key, name in files.items()})


def test_untrusted_certificate_is_rejected_with_certificate_error(create_tls_system, shf):
    system = create_tls_system(mutual=False)
    system.forwarder["nats"]["tls"] = {}
    system.configure()

    daemon = shf.start()

    wait_until(lambda: "certificate" in daemon.stderr.lower())
    assert not daemon.get_logs("forwarding")


def test_configured_tls_never_falls_back_to_plaintext(system, shf):
    system.forwarder["nats"]["tls"] = {}
    system.configure()

    daemon = shf.start()

    wait_until(lambda: "tls" in daemon.stderr.lower() or daemon.get_logs("forwarding"))
    assert not daemon.get_logs("forwarding")


@requires_2_10
def test_handshake_first_is_suggested_and_connects(create_system, server_tls, shf, tmp_path):
    system = create_system()
    system.publish([b"order"])
    server = system.broker.servers[0]
    server.config = f"tls {{ {server_tls[0]}, handshake_first: true }}"
    server.restart()
    tls = system.forwarder["nats"]["tls"] = {"ca_file": tmp_path / "ca.pem"}
    system.configure()
    assert "set nats.tls.handshake-first = true" in shf.run("check", "--connect", expect=1).stderr

    tls["handshake_first"] = True
    system.configure()
    system.drain()

    assert system.endpoint.bodies == [b"order"]


@pytest.mark.parametrize("scheme", ["ws", "wss"])
def test_websocket_forwards_large_messages_and_reconnects(create_system, server_tls, tmp_path, scheme):
    address = f"127.0.0.1:{get_free_port()}"
    security = f"tls {{ {server_tls[0]} }}" if scheme == "wss" else "no_tls: true"
    system = create_system(
        f'{PASSWORD_SERVER_CONFIG}\nwebsocket {{ listen: "{address}", {security} }}', login=PASSWORD_LOGIN
    )
    system.forwarder["nats"] = {"url": f"{scheme}://app:{SECRET}@{address}/nats"}
    if scheme == "wss":
        system.forwarder["nats"]["tls"] = {"ca_file": tmp_path / "ca.pem"}
    system.endpoint.respond = lambda request: 400 if len(request.body) > 100 else 200
    daemon = system.start(dead_letter={"on_status": [400]})
    system.publish([b"x" * 2**20])
    system.wait_until_finished()

    system.broker.servers[0].restart()

    system.endpoint.wait_for_delivery(system.publish([b"order"]))
    assert len(daemon.get_logs("dead letter")) == 1
    assert SECRET not in daemon.output


def test_websocket_url_without_extra_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "websockets", None)
    manager = ConnectionManager(NatsConfig(url=f"ws://127.0.0.1:{get_free_port()}"))

    with pytest.raises(NonRetryableBrokerError, match=r"\[websocket\] extra.* install .*websockets"):
        asyncio.run(manager.get_connection())


def test_domain_reaches_hub_through_leaf_node(tmp_path, endpoint, shf, enter_context):
    address = f"127.0.0.1:{get_free_port()}"
    hub = NatsServer(tmp_path / "hub", f'leafnodes {{ listen: "{address}" }}', jetstream="domain: hub")
    remote = f'leafnodes {{ remotes: [{{ url: "nats://{address}" }}] }}'
    leaf = NatsServer(tmp_path / "leaf", remote, jetstream="domain: leaf")
    system = SystemUnderTest(enter_context(JetStream(hub)), endpoint, shf)
    leaf_broker = enter_context(JetStream(leaf))
    system.forwarder = {"nats": {"url": leaf.url, "domain": "hub"}}
    endpoint.respond = lambda request: 400 if request.occurrence == 1 else 200
    system.publish([b"order"])

    system.drain(dead_letter={"on_status": [400]})
    system.run_dead_command("replay", "--all")
    system.drain()

    assert endpoint.delivered == [b"order"]
    assert leaf_broker.list_streams() == []
