"""Certificates, cipher suites and proxy tunnels."""

import os
import select
import socket
import ssl
import subprocess
from contextlib import suppress

import pytest
import trustme

from shf.core.models import ErrorKind
from tests.harness import Endpoint
from tests.harness.ports import HOST
from tests.harness.raw_server import OK_RESPONSE, respond_always


def create_self_signed_context(directory, *arguments):
    """Return a server context, and the path of its certificate from `openssl req -x509`."""
    certificate, key = directory / "self-signed.pem", directory / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run(
        [*command, "-out", certificate, "-keyout", key, *arguments], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context, certificate


@pytest.mark.parametrize("arguments", [[], ["-addext", "subjectAltName=DNS:localhost"]], ids=["CN", "SAN"])
def test_self_signed_certificate_in_ca_file_is_accepted(nats_system, enter_context, tmp_path, arguments):
    context, certificate = create_self_signed_context(tmp_path, *arguments)
    endpoint = enter_context(Endpoint(tls=context))
    nats_system.publish([b"order"])

    nats_system.drain(endpoint=endpoint.url.replace(HOST, "localhost"), tls={"ca_file": certificate})

    assert endpoint.delivered == [b"order"]


def test_close_during_the_handshake_is_logged_without_a_traceback(nats_system, start_server):
    server = start_server(lambda connection: connection.socket.recv(65536))
    nats_system.publish([b"order"])

    daemon = nats_system.start(endpoint=server.url.replace("http:", "https:"))
    daemon.wait_for_log("endpoint down")
    daemon.stop()

    assert all(line.startswith("{") for line in daemon.stderr.splitlines())


@pytest.mark.parametrize("suite", ["ECDHE-RSA-AES128-SHA", "AES256-GCM-SHA384", "AES128-SHA"])
def test_tls12_suite_that_curl_or_go_negotiates_is_accepted(start_server, open_sender, tmp_path, suite):
    context, certificate = create_self_signed_context(tmp_path)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers(suite)
    url = start_server(respond_always(OK_RESPONSE), tls=context).url.replace(HOST, "localhost")

    assert str(open_sender(url, tls={"ca-file": str(certificate)}).send()) == "status 200"


@pytest.mark.parametrize("http2", [False, True])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("unknown CA", "unable to get local issuer"),
        ("wrong host", "mismatch"),
        ("no client certificate", "certificate"),
    ],
)
def test_tls_failure_sends_nothing_and_names_its_cause(
    start_server, open_sender, ca, create_server_context, fault, cause, http2
):
    requests = []
    context = create_server_context("other.test" if fault == "wrong host" else HOST)
    context.set_alpn_protocols(["h2", "http/1.1"])
    if fault == "unknown CA":
        trustme.CA().cert_pem.write_to_path(ca.path)
    elif fault == "no client certificate":
        context.verify_mode = ssl.CERT_REQUIRED
    url = start_server(respond_always(OK_RESPONSE, requests), tls=context).url
    sender = open_sender(url, tls={"ca-file": str(ca.path)}, http2=http2)

    results = [sender.send() for _ in range(20)]

    assert {(result.error_kind, cause in result.detail.lower()) for result in results} == {
        (ErrorKind.TLS, True)
    }, set(map(str, results))
    assert requests == []


def test_alert_that_follows_the_request_is_a_tls_failure(
    start_server, open_sender, ca, create_server_context
):
    """In TLS 1.3 the client's handshake ends before the server has checked the client certificate."""
    context = create_server_context()
    context.verify_mode = ssl.CERT_REQUIRED

    def reject_without_reset(connection):
        with suppress(ssl.SSLError):
            context.wrap_socket(connection.socket.dup(), server_side=True)
        connection.wait_for_close()

    url = start_server(reject_without_reset).url.replace("http", "https")
    result = open_sender(url, tls={"ca-file": str(ca.path)}).send()

    assert (result.error_kind, "CERTIFICATE_REQUIRED" in result.detail) == (ErrorKind.TLS, True)


def test_corrupt_record_after_the_request_is_a_lost_connection(
    start_server, open_sender, ca, create_server_context
):
    def respond_in_plaintext(connection):
        connection.read_request()
        os.write(connection.socket.fileno(), OK_RESPONSE)

    url = start_server(respond_in_plaintext, tls=create_server_context()).url

    assert open_sender(url, tls={"ca-file": str(ca.path)}).send().error_kind is ErrorKind.CONNECTION_LOST


def create_tunnel_handler(target_port, heads):
    """Return a CONNECT proxy's handler. It connects to `target_port`, whatever the request names."""

    def handle(connection):
        heads.append(connection.read_head())
        with socket.create_connection((HOST, target_port)) as target:
            connection.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            peers = {connection.socket: target, target: connection.socket}
            while data := (source := select.select(list(peers), [], [])[0][0]).recv(1 << 20):
                peers[source].sendall(data)

    return handle


@pytest.mark.parametrize("proxy_scheme", ["http", "https"])
def test_connect_tunnel_carries_tls_to_the_endpoint(
    nats_system, enter_context, start_server, ca, create_server_context, shf, proxy_scheme
):
    heads = []
    endpoint = enter_context(Endpoint(tls=create_server_context("receiver.test")))
    proxy_context = create_server_context() if proxy_scheme == "https" else None
    proxy = start_server(create_tunnel_handler(endpoint.port, heads), tls=proxy_context)
    authority = f"receiver.test:{endpoint.port}"
    nats_system.configure(endpoint=f"https://{authority}/hook", tls={"ca_file": ca.path}, concurrency=1)
    payloads = nats_system.publish([b"small", bytes(500_000), b"last"])

    shf.run("--drain", env={"HTTPS_PROXY": f"{proxy_scheme}://user:pass@{HOST}:{proxy.port}"})

    assert endpoint.delivered == payloads
    assert heads == [
        f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n"
        "Proxy-Authorization: Basic dXNlcjpwYXNz\r\n\r\n".encode()
    ]
    assert {(request.path, "proxy-authorization" in request.headers) for request in endpoint.requests} == {
        ("/hook", False)
    }


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n", "the proxy responded to CONNECT with status 407"),
        (b"", "no connection in 0.5s"),
    ],
)
def test_failed_tunnel_is_a_connect_error(start_server, open_sender, response, expected):
    proxy = start_server(respond_always(response))
    environment = {"HTTPS_PROXY": f"{HOST}:{proxy.port}"}
    sender = open_sender(f"https://receiver.test:{proxy.port}/", environment=environment, timeout="500ms")

    assert str(sender.send()) == f"connection failed: {expected}"
    sender.run_until(lambda: proxy.closed_count == 1)
