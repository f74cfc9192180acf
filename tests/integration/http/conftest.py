import ssl

import pytest
import trustme

from tests.harness import SystemUnderTest
from tests.harness.ports import HOST
from tests.harness.raw_server import RawServer
from tests.harness.sender import Sender


@pytest.fixture
def nats_system(nats, endpoint, shf):
    """A system on NATS, for behavior that does not depend on the broker."""
    return SystemUnderTest(nats, endpoint, shf)


@pytest.fixture
def start_server(enter_context):
    return lambda handle, **options: enter_context(RawServer(handle, **options))


@pytest.fixture
def open_sender(enter_context):
    return lambda url, **settings: enter_context(Sender(url, **settings))


@pytest.fixture
def ca(tmp_path):
    """A certificate authority, whose certificate is at `ca.path`."""
    authority = trustme.CA()
    authority.path = tmp_path / "ca.pem"
    authority.cert_pem.write_to_path(authority.path)
    return authority


@pytest.fixture
def create_server_context(ca):
    def create_context(host=HOST):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        ca.issue_cert(host).configure_cert(context)
        return context

    return create_context


@pytest.fixture(params=["plain", "tls"])
def connect(request, start_server, open_sender, ca, create_server_context):
    """A function that starts a scripted server, with and without TLS, and returns it with a sender."""

    def start(handle, **settings):
        server = start_server(handle, tls=create_server_context() if request.param == "tls" else None)
        return server, open_sender(server.url, tls={"ca-file": str(ca.path)}, **settings)

    return start
