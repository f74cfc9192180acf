"""The Sentinel and Cluster keys of the `redis` block."""

import json

import pytest

URL = 'redis.url = "redis://localhost:1"'
SENTINEL = 'redis.sentinel { master = main, addresses = ["a:1"] }'


@pytest.mark.parametrize("addresses", ['["A:1", "[::1]:2", sentinel_3]', '"A:1, [::1]:2 sentinel_3"'])
def test_sentinel_addresses_are_parsed_from_list_or_text(build_config, addresses):
    config = build_config(forwarder=f"{URL}, redis.sentinel {{ master = main, addresses = {addresses} }}")

    assert config.redis.sentinel.addresses == (("a", 1), ("::1", 2), ("sentinel_3", 26379))
    assert config.redis.dump_effective()["sentinel"]["addresses"] == ["a:1", "[::1]:2", "sentinel_3:26379"]


def test_sentinel_password_is_masked(build_config):
    config = build_config(forwarder=f"{URL}, {SENTINEL}, redis.sentinel.password = hunter2")

    assert "hunter2" in config.get_secrets()
    assert "hunter2" not in json.dumps(config.dump_effective()) + repr(config)


@pytest.mark.parametrize(
    ("keys", "expected_error"),
    [
        (f"{SENTINEL}, redis.cluster = true", "redis.cluster: conflicts with sentinel"),
        ('redis { url = "redis://a:1/2", cluster = true }', "redis.url: selects a database"),
        ("redis.sentinel.master = main", "redis.sentinel.addresses: is required"),
        ('redis.sentinel.addresses = ["a:1"]', "redis.sentinel.master: is required"),
        (f"{SENTINEL}, redis.sentinel.user = shf", "redis.sentinel.user: needs a password"),
        (f"{SENTINEL}, redis.tls {{}}", "redis.tls: has no effect"),
        (f'{SENTINEL}, redis.sentinel.addresses = ["a:0"]', "redis.sentinel.addresses: needs a host"),
        (f"{SENTINEL}, redis.sentinel.addresses = [1]", "redis.sentinel.addresses: must be a list"),
        (f'{SENTINEL}, redis.sentinel.addresses = ["redis://a:1"]', "without a scheme or a password"),
        (f'{SENTINEL}, redis.sentinel.addresses = [":hunter2@a:1"]', "without a scheme or a password"),
    ],
)
def test_invalid_topology_is_rejected(get_errors, keys, expected_error):
    (error,) = map(str, get_errors(forwarder=f"{URL}, {keys}"))

    assert expected_error in error
    assert "hunter2" not in error


def test_cluster_accepts_database_zero(build_config):
    assert build_config(forwarder='redis { url = "redis://a:1/0", cluster = true }').redis.cluster
