"""Vhosts, users, permissions and TLS."""

from tests.harness import SystemUnderTest, create_test_ca, get_free_port
from tests.harness.descriptors import consume_without_descriptors
from tests.harness.ports import HOST


def test_user_connects_to_vhost_and_rejected_connections_report_cause(broker, endpoint, shf, create_account):
    url = create_account()
    system = SystemUnderTest(broker, endpoint, shf, "orders")
    expected_errors = {
        url.replace("7f3a", "wrong"): "refused the user and password",
        f"{url}/absent": "refused the vhost absent",
    }
    for invalid_url, cause in expected_errors.items():
        system.forwarder = {"rabbitmq": {"url": invalid_url}}
        system.configure()
        assert cause in shf.run(expect=1).stderr

    system.forwarder = {"rabbitmq": {"url": f"{url}/eu%2Fshop"}}
    system.configure()
    shf.run("publish", system.NAME, "order")
    system.drain()

    assert endpoint.bodies == [b"order"]
    assert not any("s3cret" in process.output for process in shf.processes)


def test_user_without_configure_permission_still_gets_retries(system, endpoint, create_account):
    system.forwarder = {"rabbitmq": {"url": create_account(configure="^orders")}}
    endpoint.respond = lambda request: 500 if request.attempt < 3 else 200
    system.publish([b"order"])

    process = system.drain()

    assert [request.attempt for request in endpoint.requests] == [1, 2, 3]
    assert "ACCESS_REFUSED" in process.get_logs("retries cannot be stored")[0]["error"]


def test_mutual_tls_verifies_server_and_client_certificates(system, endpoint, tmp_path):
    certificate_authority, port = create_test_ca(), get_free_port()
    ca, server, client = (tmp_path / f"{name}.pem" for name in ("ca", "server", "client"))
    certificate_authority.cert_pem.write_to_path(ca)
    for path in server, client:
        certificate_authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(path)
    system.broker.server.evaluate(
        "application:ensure_all_started(ssl),"
        # Erlang's default verification rejects an extension of these certificates.
        "Verify = fun(_, {bad_cert, _} = Why, _) -> {fail, Why}; (_, _, State) -> {valid, State} end,"
        f'ok = rabbit_networking:start_ssl_listener({{"{HOST}", {port}}}, [{{cacertfile, "{ca}"}},'
        f'{{certfile, "{server}"}}, {{verify, verify_peer}}, {{verify_fun, {{Verify, []}}}},'
        "{fail_if_no_peer_cert, true}], 1)"
    )
    url = f"amqps://{HOST}:{port}"
    system.publish([b"order"])

    system.forwarder = {"rabbitmq": {"url": url}}
    system.configure()
    assert "not trusted" in system.shf.run(expect=1).stderr
    # With the CA in the system's trust store, the handshake fails only for the missing client certificate.
    assert (
        "not trusted"
        not in system.shf.run("check", "--connect", expect=1, env={"SSL_CERT_FILE": str(ca)}).output
    )

    system.forwarder = {"rabbitmq": {"url": url, "tls": {"ca_file": ca, "cert_file": client}}}
    system.configure()
    system.drain()
    assert endpoint.bodies == [b"order"]


def test_descriptor_exhaustion_fails_connect_with_its_cause_and_does_not_affect_fetch(system):
    address = f"localhost:{system.broker.ports[0]}"
    system.forwarder = {"rabbitmq": {"url": f"amqp://{address}"}}
    system.configure()
    system.publish([b"order"])

    lines = consume_without_descriptors(system.shf.config_path)

    assert lines == [f"RabbitMQ at {address}: too many open files", "order"]
