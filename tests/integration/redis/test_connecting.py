"""Authentication, ACL permissions, TLS and connection errors."""

import re
from pathlib import Path

import pytest

from shf.brokers.errors import NonRetryableBrokerError
from tests.harness import create_test_ca, generate_payloads, get_free_port, wait_until
from tests.harness.descriptors import consume_without_descriptors

SECRET = "s3cret-9d27c1"


def test_password_authenticates_and_wrong_or_missing_password_is_reported(create_system, endpoint, shf):
    system = create_system("--requirepass", f"{SECRET}/@", password=f"{SECRET}/@")
    system.publish([b"order"])
    for userinfo, expected_error in [
        ("", "without a password"),
        (f":{SECRET}@", "refused the user and password"),
    ]:
        system.forwarder = {"redis": {"url": f"redis://{userinfo}127.0.0.1:{system.broker.port}"}}
        system.configure()
        assert expected_error in shf.run(expect=1).stderr

    system.forwarder = {"redis": {"url": f"redis://:{SECRET}%2F%40@127.0.0.1:{system.broker.port}/0"}}
    system.drain(concurrency=1)

    assert endpoint.bodies == [b"order"]
    assert not any(SECRET in process.output for process in shf.processes)


def test_documented_permissions_suffice_and_missing_permission_is_reported(system, endpoint, shf):
    documentation = (Path(__file__).parents[3] / "docs/redis.md").read_text()
    system.broker.client.execute_command(
        *re.search("ACL SETUSER.*", documentation)[0].replace("PASSWORD", SECRET).split()
    )
    system.forwarder = {"redis": {"url": f"redis://shf:{SECRET}@127.0.0.1:{system.broker.port}"}}
    system.subject = "orders"
    endpoint.respond = lambda request: 500 if request.occurrence < 4 else 200
    system.publish([b"order"])

    system.drain(retry={"max_attempts": 2})
    system.run_dead_command("replay", "--all")
    system.drain()

    assert [request.attempt for request in endpoint.requests] == [1, 2, 1, 2]
    system.configure(subject="another")
    assert "denied a permission" in shf.run(expect=1).stderr


@pytest.mark.parametrize("options", [[], ["--rename-command", "CONFIG", ""]], ids=["CONFIG", "INFO"])
@pytest.mark.parametrize("policy", ["allkeys-lru", "noeviction"])
def test_eviction_policy_causes_a_warning(create_system, policy, options):
    system = create_system("--maxmemory", "100mb", "--maxmemory-policy", policy, *options)

    assert ("evict whole streams" in system.drain().stderr) == (policy == "allkeys-lru")


def test_tls_verifies_server_and_presents_client_certificate(create_system, endpoint, shf, tmp_path):
    certificate_authority, port = create_test_ca(), get_free_port()
    ca_path, key_and_cert_path = tmp_path / "ca.pem", tmp_path / "both.pem"
    certificate_authority.cert_pem.write_to_path(ca_path)
    certificate_authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        key_and_cert_path
    )
    system = create_system(
        "--tls-port",
        port,
        "--tls-cert-file",
        key_and_cert_path,
        "--tls-key-file",
        key_and_cert_path,
        "--tls-ca-cert-file",
        ca_path,
    )
    system.publish([b"order"])

    system.forwarder = {"redis": {"url": f"rediss://127.0.0.1:{port}"}}
    system.configure()
    assert "not trusted" in shf.run(expect=1).stderr

    system.forwarder["redis"]["tls"] = {"ca_file": ca_path, "cert_file": key_and_cert_path}
    system.drain(concurrency=1)
    assert endpoint.bodies == [b"order"]


@pytest.mark.parametrize(
    ("suffix", "expected_error"), [("/orders", "database number"), ("/99", "out of range")]
)
async def test_invalid_database_is_rejected(system, open_broker, suffix, expected_error):
    system.forwarder["redis"]["url"] += suffix
    async with open_broker() as (broker, subscription):
        with pytest.raises(NonRetryableBrokerError, match=expected_error):
            await broker.validate(subscription)


def test_key_of_wrong_type_does_not_block_other_subscriptions(system, endpoint):
    daemon = system.start(
        system.build_subscription(), system.build_subscription(name="wrong-type", subject="wrong-type")
    )

    system.broker.client.set("wrong-type", "text")
    wait_until(lambda: "WRONGTYPE" in daemon.stderr)
    system.publish([b"order"])

    endpoint.wait_for_delivery([b"order"])


def test_script_source_is_sent_once_and_again_after_script_flush(create_system, endpoint):
    system = create_system()
    client = system.broker.client
    endpoint.respond = 400
    payloads = system.publish(generate_payloads(200))
    system.start(dead_letter={"on_status": [400]})
    system.wait_until_finished()

    endpoint.respond = 200
    client.script_flush()
    system.run_dead_command("replay", "--all")

    endpoint.wait_for_delivery(payloads)
    assert client.info("errorstats")["errorstat_NOSCRIPT"]["count"] < len(payloads) / 10


def test_demoted_server_loses_every_connection_of_shf(system, endpoint):
    client = system.broker.client

    def list_shf_connection_ids():
        return {connection["id"] for connection in client.client_list()} - {str(client.client_id())}

    daemon = system.start(rate_limit="100/1s", lease="1s")
    wait_until(lambda: client.info("clients")["blocked_clients"] and client.pubsub_channels())
    connection_ids = list_shf_connection_ids()

    client.replicaof("127.0.0.1", get_free_port())

    assert "read-only replica" in daemon.wait_for_log("broker unreachable")["cause"]
    wait_until(lambda: not connection_ids & list_shf_connection_ids())
    assert "read-only replica" in system.shf.run("check", "--connect", expect=1).output
    client.replicaof("NO", "ONE")
    endpoint.wait_for_delivery(system.publish([b"order"]))


def test_descriptor_exhaustion_fails_connect_with_its_cause_and_does_not_affect_fetch(system):
    address = f"localhost:{system.broker.ports[0]}"
    system.forwarder = {"redis": {"url": f"redis://{address}"}}
    system.configure()
    system.publish([b"order"])

    lines = consume_without_descriptors(system.shf.config_path)

    assert lines == [f"Redis at {address}: too many open files", "order"]
