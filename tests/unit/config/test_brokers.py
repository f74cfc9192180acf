"""The broker blocks, and redaction of the secrets in a config."""

import json
import ssl
from base64 import b64encode

import pytest
import trustme

from shf.config import CreateStreamConfig, redact_url


def test_nats_urls_are_normalized(build_config):
    nats = build_config(forwarder='nats.url = "a, TLS://b:1/,u:p@[::1],"').nats
    assert nats.urls == ("nats://a:4222", "tls://b:1", "nats://u:p@[::1]:4222")


def test_websocket_urls_keep_path_and_use_http_ports(build_config):
    nats = build_config(forwarder='nats.url = "ws://a,WSS://b/nats,wss://c:1"').nats
    assert nats.urls == ("ws://a:80", "wss://b:443/nats", "wss://c:1")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("true", CreateStreamConfig()),
        ("off", None),
        (
            "{ max-bytes = 10MB, replicas = 3 }",
            CreateStreamConfig(keep_delivered=604800, max_bytes=10**7, replicas=3),
        ),
    ],
)
def test_create_stream_accepts_boolean_or_block(build_config, keys, expected):
    assert build_config(forwarder=f"nats.create-stream = {keys}").nats.create_stream == expected


@pytest.mark.parametrize(
    ("keys", "expected_prefix"),
    [
        ('nats.url = "http://h:1"', "nats.url: must start with nats:// or tls:// or ws:// or wss://"),
        ('nats.url = "wss://h/nats?key=1"', "nats.url: must end after a path"),
        ('nats { url = "ws://h:1", tls {} }', "nats.tls: has no effect on an unencrypted url"),
        ('nats.inbox-prefix = "_INBOX_app.>"', "nats.inbox-prefix: must contain no wildcard"),
        ('nats.api-prefix = "JS..API"', "nats.api-prefix: must be tokens separated by single dots"),
        ('nats { api-prefix = "JS.hub.API", domain = hub }', "nats.api-prefix: conflicts with domain"),
        ('nats.url = "nats://u:1/2@h:1"', "nats.url: needs a host"),
        ('nats.url = "nats://h:1/path"', "nats.url: must end after the port"),
        ("nats.user = u", "nats.user: needs a password"),
        ("nats.password = p", "nats.password: needs a user"),
        ('nats { token = t, url = "u:p@h:1" }', "nats.token: conflicts with the credentials in url"),
        ("nats.credentials-file = absent.creds", "nats.credentials-file: cannot be read"),
        ("nats.create-stream = maybe", "nats.create-stream: must be true, false or a block"),
        ("nats.create-stream.replicas = 6", "nats.create-stream.replicas: must be at most 5"),
        ('redis.url = "redis://localhost:1", redis.tls {}', "redis.tls: has no effect on an unencrypted url"),
        ('rabbitmq.url = "http://h:1"', "rabbitmq.url: must start with amqp://"),
        ('rabbitmq.url = "amqp://u:1#2@h:1"', "rabbitmq.url: needs a host"),
        (
            'rabbitmq.url = "amqps://h:1/?name=x&cafile=ca.pem"',
            "rabbitmq.url: cannot set TLS options (cafile)",
        ),
    ],
)
def test_broker_block_error_names_key_and_cause(get_errors, keys, expected_prefix):
    [error] = get_errors(forwarder=keys)
    assert error.startswith(expected_prefix)


@pytest.fixture(scope="module")
def pem_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pem")
    ca = trustme.CA()
    client_certificate = ca.issue_cert("client")
    ca.cert_pem.write_to_path(directory / "ca")
    ca.private_key_pem.write_to_path(directory / "other-key")
    client_certificate.cert_chain_pems[0].write_to_path(directory / "cert")
    client_certificate.private_key_pem.write_to_path(directory / "key")
    return directory


def test_ssl_context_trusts_only_configured_ca(build_config, pem_directory, monkeypatch):
    monkeypatch.chdir(pem_directory)
    tls = build_config(forwarder="nats.tls { ca-file = ca, cert-file = cert, key-file = key }").nats.tls
    context = tls.create_ssl_context()
    assert (context.verify_mode, context.check_hostname) == (ssl.CERT_REQUIRED, True)
    assert len(context.get_ca_certs()) == 1


@pytest.mark.parametrize(
    ("keys", "hint"),
    [
        ("ca-file = key", "contains no PEM certificate"),
        ("cert-file = cert, key-file = other-key", "cannot be loaded"),
        ("cert-file = cert, key-file = absent", "cannot be read"),
        ("key-file = key", "add cert-file"),
    ],
)
def test_invalid_tls_files_are_rejected(get_errors, pem_directory, monkeypatch, keys, hint):
    monkeypatch.chdir(pem_directory)
    [error] = get_errors(forwarder=f"nats.tls {{ {keys} }}")
    assert hint in error


@pytest.fixture
def config_with_secrets(build_config):
    return build_config(
        """broker = nats
        endpoint = "https://me:hush%2F1@h:1/hook?key=hush%202&hush3"
        headers = ["Authorization: Bearer hush4", "Cookie: a=hush5; b=hush6"]""",
        """nats { url = "nats://h:1", user = u, password = hush7 }
        redis.url = "redis://:hush8@h:1"
        """,
    )


def test_get_secrets_returns_every_encoding(config_with_secrets):
    assert config_with_secrets.get_secrets() >= {
        *("me:hush%2F1", "me:hush/1", "hush%2F1", "hush/1", b64encode(b"me:hush/1").decode()),
        *("key=hush%202&hush3", "hush%202", "hush 2", "hush3"),
        *("Bearer hush4", "hush4", "hush5", "hush6", "hush7", "hush8"),
    }
    assert config_with_secrets.get_secrets().isdisjoint({"", "me", "u", "Bearer"})


def test_dump_and_repr_contain_no_secrets(config_with_secrets):
    assert "hush" not in json.dumps(config_with_secrets.dump_effective()) + repr(config_with_secrets)


def test_dump_omits_unused_brokers(config_with_secrets):
    assert list(config_with_secrets.dump_effective()) == [
        "nats",
        "admin",
        "log",
        "rate-limit-groups",
        "shutdown-grace",
        "subscriptions",
    ]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://u:p@ss@h:1/x?a=b@c", "https://***@h:1/x?***"),
        ("token@h:4222", "***@h:4222"),
        ("http://h:1/@me", "http://h:1/@me"),
    ],
)
def test_redact_url_removes_userinfo_and_query(url, expected):
    assert redact_url(url) == expected
