import httpx
import pytest

from tests.harness import SystemUnderTest, get_free_port
from tests.integration.operations.support import AdminClient


@pytest.fixture
def nats_system(nats, endpoint, shf):
    """A system on NATS alone, for behavior that does not depend on the broker."""
    return SystemUnderTest(nats, endpoint, shf)


@pytest.fixture
def create_admin(enter_context):
    """`create_admin(system)` enables the admin server in the system's config, and returns a client."""

    def enable_admin_server(system, host="127.0.0.1", **options):
        port = get_free_port()
        system.forwarder["admin"] = {"listen": f"{host}:{port}", **options}
        return AdminClient(
            enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30))
        )

    return enable_admin_server
