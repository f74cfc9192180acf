"""Finding the primary through sentinels or a cluster node: credentials, TLS and wrong settings."""

import contextlib
import re
from pathlib import Path

import pytest
from redis.crc import REDIS_CLUSTER_HASH_SLOTS

from shf.brokers.errors import BrokerConnectionError, NonRetryableBrokerError
from tests.harness import create_test_ca, get_free_port, wait_until
from tests.harness.ports import HOST
from tests.harness.redis import Redis
from tests.harness.redis_cluster import build_cluster_options, run_cluster_command
from tests.harness.redis_sentinel import MASTER_NAME, build_sentinel_config, create_sentinel

DOCUMENTATION = (Path(__file__).parents[3] / "docs/redis.md").read_text()
DATA_SECRET, SENTINEL_SECRET = "data-9d27c1", "sentinel-51be03"


@pytest.fixture
def start_sentinel(tmp_path, enter_context):
    """Return a function that starts a sentinel, which never reaches the quorum for a failover."""

    def start_with_config(primary_port, *config_lines):
        directory = tmp_path / f"sentinel-{primary_port}"
        sentinel = create_sentinel(directory, primary_port, *config_lines, quorum=9)
        enter_context(contextlib.ExitStack()).callback(sentinel.kill)
        sentinel.start()
        return sentinel

    return start_with_config


@pytest.fixture
def tls(tmp_path):
    """The `tls` block for shf, and a function that returns a server's TLS settings for a port."""
    certificate_authority = create_test_ca()
    ca_path, key_and_cert_path = tmp_path / "ca.pem", tmp_path / "both.pem"
    certificate_authority.cert_pem.write_to_path(ca_path)
    certificate_authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(key_and_cert_path)
    settings = {
        "tls-cert-file": key_and_cert_path,
        "tls-key-file": key_and_cert_path,
        "tls-ca-cert-file": ca_path,
        "tls-replication": "yes",
    }
    return {"ca_file": ca_path, "cert_file": key_and_cert_path}, lambda port: settings | {"tls-port": port}


def format_options(settings):
    return [part for name, value in settings.items() for part in (f"--{name}", value)]


def create_documented_user(server, index, password):
    """Run the `ACL SETUSER` example number `index` of the docs."""
    command = re.findall("ACL SETUSER.*", DOCUMENTATION)[index]
    server.client.execute_command(*command.replace("PASSWORD", password).split())


async def assert_validation_fails(system, open_broker, config, error_type, expected_error):
    system.forwarder = {"redis": config}
    async with open_broker() as (broker, subscription):
        with pytest.raises(error_type, match=expected_error):
            await broker.validate(subscription)


def test_sentinel_uses_tls_and_its_own_credentials(create_system, start_sentinel, tls, endpoint, shf):
    tls_config, get_tls_settings = tls
    primary_port, sentinel_port = get_free_port(), get_free_port()
    system = create_system(*format_options(get_tls_settings(primary_port)))
    sentinel = start_sentinel(
        primary_port, *(f"{name} {value}" for name, value in get_tls_settings(sentinel_port).items())
    )
    create_documented_user(system.broker, 0, DATA_SECRET)
    create_documented_user(sentinel, 2, SENTINEL_SECRET)
    sentinel_config = build_sentinel_config([get_free_port(), sentinel_port]) | {"user": "shf"}
    config = {"url": f"rediss://shf:{DATA_SECRET}@{HOST}:1", "tls": tls_config, "sentinel": sentinel_config}
    system.forwarder, system.subject = {"redis": config}, "orders"
    system.publish([b"order"])

    sentinel_config["password"] = DATA_SECRET
    system.configure()
    assert "refused the user and password: check redis.sentinel.password" in shf.run(expect=1).stderr

    sentinel_config["password"] = SENTINEL_SECRET
    system.drain(concurrency=1)

    assert endpoint.bodies == [b"order"]
    assert not any(re.search(f"{DATA_SECRET}|{SENTINEL_SECRET}", process.output) for process in shf.processes)


async def test_wrong_topology_setting_is_named(system, open_broker, start_sentinel):
    server_port = system.broker.port
    sentinel_port = start_sentinel(server_port).port
    server_url, sentinel_url = (f"redis://{HOST}:{port}" for port in (server_port, sentinel_port))
    for config, expected_error in [
        ({"url": sentinel_url}, "is a sentinel: list it in redis.sentinel.addresses"),
        ({"url": f"{sentinel_url}/1"}, "is a sentinel: list it in redis.sentinel.addresses"),
        ({"url": server_url, "cluster": True}, "not a cluster node: remove redis.cluster"),
        ({"url": sentinel_url, "cluster": True}, "not a cluster node: remove redis.cluster"),
        (
            {"url": server_url, "sentinel": build_sentinel_config([server_port])},
            "not a sentinel: check redis.sentinel.addresses",
        ),
        (
            {"url": server_url, "sentinel": build_sentinel_config([sentinel_port]) | {"master": "mian"}},
            "no primary named mian: check redis.sentinel.master",
        ),
    ]:
        await assert_validation_fails(system, open_broker, config, NonRetryableBrokerError, expected_error)


async def test_unreachable_sentinels_and_replica_as_primary_are_retryable(
    system, open_broker, start_sentinel
):
    config = system.forwarder["redis"] | {"sentinel": build_sentinel_config([get_free_port()])}
    await assert_validation_fails(
        system, open_broker, config, BrokerConnectionError, "sentinel at .* refused"
    )

    config["sentinel"] = build_sentinel_config([start_sentinel(system.broker.port).port])
    system.broker.client.replicaof(HOST, get_free_port())
    await assert_validation_fails(system, open_broker, config, BrokerConnectionError, "is a replica")


def test_sentinel_that_missed_failover_is_outvoted_by_epoch(
    system, start_sentinel, endpoint, tmp_path, enter_context
):
    old_primary = enter_context(Redis(tmp_path / "old"))
    sentinels = [
        start_sentinel(old_primary.port),
        start_sentinel(system.broker.port, f"sentinel config-epoch {MASTER_NAME} 1"),
    ]
    system.forwarder["redis"]["sentinel"] = build_sentinel_config(sentinel.port for sentinel in sentinels)
    daemon = system.start()
    endpoint.wait_for_delivery(system.publish([b"first"]))

    sentinels[1].kill()
    daemon.wait_for_log("sentinels unavailable")

    endpoint.wait_for_delivery(system.publish([b"second"]))
    assert old_primary.client.dbsize() == 0


def test_cluster_node_works_with_tls_and_documented_permissions(create_system, tls, endpoint, shf):
    tls_config, get_tls_settings = tls
    port = get_free_port()
    settings = get_tls_settings(port) | {"tls-cluster": "yes"}
    system = create_system(*build_cluster_options(), *format_options(settings))
    node = system.broker
    run_cluster_command(node, "ADDSLOTSRANGE", 0, REDIS_CLUSTER_HASH_SLOTS - 1)
    create_documented_user(node, 0, DATA_SECRET)
    config = {"url": f"rediss://shf:{DATA_SECRET}@{HOST}:{port}", "tls": tls_config, "cluster": True}
    system.forwarder, system.subject = {"redis": config}, "orders"
    system.configure()
    assert re.search(r"denied a permission: .*cluster\|slots", shf.run(expect=1).stderr)

    create_documented_user(node, 1, DATA_SECRET)
    wait_until(lambda: b"cluster_state:ok" in run_cluster_command(node, "INFO"))
    system.publish([b"first"])
    assert "redis.cluster" not in system.drain().stderr

    # Without the setting, a node still serves the streams in its own slots.
    del config["cluster"]
    system.publish([b"second"])
    assert "set redis.cluster = true" in system.drain(concurrency=1).stderr
    assert endpoint.bodies == [b"first", b"second"]
