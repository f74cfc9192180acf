"""shf and curl send the same requests. The servers must see the same, and the clients report the same."""

import random
import subprocess

import pytest

from benchmarks.nginx import Nginx
from shf.http.headers import USER_AGENT
from tests.harness.ports import HOST, get_free_port
from tests.harness.receivers import Receiver

pytestmark = pytest.mark.slow

STATUSES = [200, 204, 308, 422, 503]
PAYLOADS = [b"", b'{"a": 1}', b"\r\n0\r\n\r\nGET / HTTP/1.1\r\n\r\n", random.Random(1).randbytes(900_000)]
HEADERS = {"Content-Type": "application/octet-stream", "X-Name": "Zoë 東京"}
STATIC_HEADERS = ["SOAPAction: submit"]
DELIVERY_HEADER_PREFIXES = ("stan-", "shf-", "idempotency-key")
# Makes every failure a dead letter, which records its status.
SINGLE_ATTEMPT = {"retry": {"max_attempts": 1}, "outage": "none"}

OK = b"HTTP/1.1 200 OK\r\n"
RAW_RESPONSES = {
    "close-delimited": b"HTTP/1.0 200 OK\r\n\r\nbody",
    "no reason phrase": b"HTTP/1.1 200\r\nContent-Length: 0\r\n\r\n",
    "non-ASCII reason phrase": b"HTTP/1.1 200 Tr\xe8s bien\r\nContent-Length: 0\r\n\r\n",
    "bare line feeds": b"HTTP/1.1 200 OK\nContent-Length: 1\n\nx",
    "folded header": OK + b"A: b\r\n c\r\nContent-Length: 0\r\n\r\n",
    "space in a name": OK + b"A b: c\r\nContent-Length: 0\r\n\r\n",
    "110 headers": OK + b"A: b\r\n" * 110 + b"Content-Length: 0\r\n\r\n",
    "60 KB header": OK + b"A: " + b"b" * 60_000 + b"\r\nContent-Length: 0\r\n\r\n",
    "repeated length": OK + b"Content-Length: 1\r\nContent-Length: 1\r\n\r\nx",
    "length and chunks": OK + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n",
    "invalid chunk": OK + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
    "truncated body": b"HTTP/1.1 422 No\r\nContent-Length: 9\r\n\r\nhalf",
    "truncated headers": OK + b"A: b\r\nContent-",
    "surplus body": OK + b"Content-Length: 1\r\n\r\nxyz",
    "204 with a body": b"HTTP/1.1 204 OK\r\nContent-Length: 1\r\n\r\nx",
    "interim responses": b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nLink: a\r\n\r\n" + OK + b"\r\n",
    "unknown status": b"HTTP/1.1 799 Odd\r\nContent-Length: 0\r\n\r\n",
    "two-digit status": b"HTTP/1.1 20 OK\r\n\r\n",
    "not HTTP": b"SSH-2.0-OpenSSH\r\n",
    "nothing": b"",
}


def post_with_curl(url, payload, *arguments):
    """Return the status that curl reports, or None."""
    headers = [*STATIC_HEADERS, *map(": ".join, HEADERS.items()), f"User-Agent: {USER_AGENT}", "Expect:"]
    command = ["curl", "-q", "-s", "--noproxy", "*", "-o", "/dev/null", "-w", "%{http_code}"]
    command += ["--data-binary", "@-", *(f"-H{header}" for header in headers), *arguments, url]
    return (
        int(subprocess.run(command, input=payload, capture_output=True, timeout=30, check=False).stdout)
        or None
    )


def normalize_requests(requests):
    return sorted(
        (
            request["method"],
            request["target"],
            request["body_sha256"],
            sorted(
                header
                for header in request["headers"]
                if not header[0].lower().startswith(DELIVERY_HEADER_PREFIXES)
            ),
        )
        for request in requests
    )


@pytest.mark.parametrize("server_name", ["nginx", "uvicorn", "node", "node over HTTP/2"])
def test_server_receives_the_same_from_shf_and_curl(nats_system, enter_context, tmp_path, ca, server_name):
    is_http2, pem_file = "HTTP/2" in server_name, tmp_path / "server.pem"
    ca.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(pem_file)
    receiver_name = "uvicorn" if server_name == "uvicorn" else "node"
    receiver = enter_context(Receiver(receiver_name, tmp_path, pem_file if is_http2 else None))
    origin = receiver.origin
    if server_name == "nginx":  # It parses the request, and passes it on to be recorded.
        address = f"{HOST}:{get_free_port()}"
        directives = f"server {{ listen {address}; location / {{ proxy_pass {origin}; }} }}"
        enter_context(Nginx(tmp_path / "nginx", directives + " client_body_buffer_size 1m;"))
        origin = f"http://{address}"
    urls = {
        status: origin.replace("//", "//us%40er:pass@") + f"/caf%C3%A9/{status}?a=b%20c"
        for status in STATUSES
    }
    settings = SINGLE_ATTEMPT | {"headers": [*STATIC_HEADERS, "X-Name"], "healthy_status": [200, 204]}
    if is_http2:
        settings |= {"http2": True, "tls": {"ca_file": ca.path}}
    nats_system.publish(PAYLOADS, HEADERS)

    nats_system.drain(
        *(
            nats_system.build_subscription(name=f"s{status}", endpoint=url, **settings)
            for status, url in urls.items()
        )
    )
    shf_requests = receiver.read_requests()
    for status, url in urls.items():
        curl_statuses = [post_with_curl(url, payload, "--cacert", ca.path) for payload in PAYLOADS]
        assert curl_statuses == [status] * len(PAYLOADS)
        dead_letters = nats_system.list_dead_letters(name=f"s{status}")
        assert [entry["status"] for entry in dead_letters] == ([] if status < 300 else curl_statuses)

    assert len(shf_requests) == len(STATUSES) * len(PAYLOADS)
    assert normalize_requests(shf_requests) == normalize_requests(
        receiver.read_requests()[len(shf_requests) :]
    )


@pytest.mark.parametrize("case", RAW_RESPONSES)
def test_shf_and_curl_write_the_same_bytes_and_report_the_same_status(start_server, open_sender, case):
    requests = []

    def respond(connection):
        head, body = connection.read_request()
        lines = [
            line
            for line in head.split(b"\r\n")
            if not line.decode().lower().startswith(DELIVERY_HEADER_PREFIXES)
        ]
        requests.append((lines[0], sorted(lines), body))
        connection.write(RAW_RESPONSES[case])

    url = start_server(respond).url
    sender = open_sender(url, headers=[*STATIC_HEADERS, "X-Name"])

    assert sender.send(PAYLOADS[2], list(HEADERS.items())).status == post_with_curl(url, PAYLOADS[2])
    assert requests[0] == requests[1]
