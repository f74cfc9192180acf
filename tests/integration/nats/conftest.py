import pytest

from tests.harness import JetStream, NatsServer, SystemUnderTest


@pytest.fixture
def broker(nats):
    return nats


@pytest.fixture
def create_system(tmp_path, endpoint, shf, enter_context):
    """Return a factory of systems with a custom server. `login` and `tls` are for the test's own client.

    With a `subject`, the server has no stream. Otherwise it has one, with `stream_config`.
    """

    def create(config="", *, jetstream="", login=None, tls=None, subject=None, **stream_config):
        server = NatsServer(tmp_path / "custom", config, jetstream=jetstream)
        broker = enter_context(JetStream(server, login=login, tls=tls))
        return SystemUnderTest(broker, endpoint, shf, subject or broker.create_subject(**stream_config))

    return create


def pytest_itemcollected(item):
    item.add_marker("nats")
