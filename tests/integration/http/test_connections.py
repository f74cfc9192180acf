"""TLS, HTTP/2 and proxies."""

import signal

import pytest
import trustme

from benchmarks.nginx import Nginx
from shf.core.url import parse_url
from shf.http.proxy import ProxySelector
from tests.harness import Endpoint, wait_until
from tests.harness.system import generate_payloads


def test_mutual_tls_and_http2_work_after_reload_adds_ca(nats_system, enter_context, tmp_path):
    nginx = enter_context(Nginx(tmp_path / "nginx"))
    ca_file = tmp_path / "trusted.pem"
    trustme.CA().cert_pem.write_to_path(ca_file)
    url = nginx.get_url("/who", secure=True).replace("//", "//user:pass@")
    nats_system.publish(generate_payloads(3))
    daemon = nats_system.start(
        endpoint=url, http2=True, tls={"ca_file": ca_file, "cert_file": nginx.client_file}
    )
    assert "tls failed" in daemon.wait_for_log("delivery failed")["cause"]

    ca_file.write_bytes(ca_file.read_bytes() + nginx.ca_file.read_bytes())
    daemon.send_signal(signal.SIGHUP)

    nats_system.wait_until_finished()
    assert wait_until(nginx.read_client_log) == {"HTTP/2.0 SUCCESS user"}


def test_system_cas_are_trusted_with_or_without_ca_file(nats_system, enter_context, tmp_path, shf):
    nginx = enter_context(Nginx(tmp_path / "nginx"))
    trustme.CA().cert_pem.write_to_path(other_ca_file := tmp_path / "other.pem")
    url = nginx.get_url("/who", secure=True)
    nats_system.configure(
        nats_system.build_subscription(endpoint=url),
        nats_system.build_subscription(
            name="private", endpoint=url, http2=True, tls={"ca_file": other_ca_file}
        ),
    )
    nats_system.publish([b"order"])

    shf.run("--drain", env={"SSL_CERT_FILE": str(nginx.ca_file)})

    assert nginx.read_client_log() == {"HTTP/1.1 NONE -", "HTTP/2.0 NONE -"}


def test_proxy_is_used_for_every_host_except_loopback(nats_system, endpoint, enter_context, shf):
    proxy = enter_context(Endpoint(403))
    proxy_address = f"user:pass@127.0.0.1:{proxy.port}"
    nats_system.configure(
        nats_system.build_subscription(),
        nats_system.build_subscription(name="plain", endpoint="http://receiver.test:80/hook"),
        nats_system.build_subscription(name="secure", endpoint="https://receiver.test:443/hook"),
    )
    nats_system.publish([b"order"])

    shf.start(env={"HTTP_PROXY": proxy_address, "https_proxy": f"http://{proxy_address}"})

    endpoint.wait_for_delivery([b"order"])
    wait_until(lambda: len({request.method for request in proxy.requests}) == 2)
    assert {
        (request.method, request.path, request.headers["proxy-authorization"]) for request in proxy.requests
    } == {
        ("POST", "http://receiver.test/hook", "Basic dXNlcjpwYXNz"),
        ("CONNECT", "receiver.test:443", "Basic dXNlcjpwYXNz"),
    }


@pytest.mark.parametrize(
    ("no_proxy", "direct_host", "proxied_host"),
    [
        ("a.test", "x.a.test", "xa.test"),
        ("b.test, .a.test", "x.a.test", "a.test"),
        ("a.test:8443", "a.test:8443", "a.test"),
        ("192.0.2.0/24", "192.0.2.7", "198.51.100.1"),
        ("[2001:db8::1]:443", "[2001:db8::1]", "[2001:db8::2]"),
        ("", "[::1]", "a.test"),
    ],
)
def test_no_proxy_exempts_only_matching_hosts(no_proxy, direct_host, proxied_host):
    proxies = ProxySelector({"HTTPS_PROXY": "proxy.test:3128", "NO_PROXY": no_proxy})

    assert proxies.select_proxy(parse_url(f"https://{direct_host}/")) is None
    assert proxies.select_proxy(parse_url(f"https://{proxied_host}/")) == parse_url("http://proxy.test:3128")
