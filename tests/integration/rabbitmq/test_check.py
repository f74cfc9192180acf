"""`shf check --connect` finds what would stop the daemon, and changes nothing."""

import asyncio
from types import SimpleNamespace

import pytest

from shf.brokers.errors import BrokerError
from shf.brokers.rabbitmq import RabbitMQBroker
from shf.config import RabbitMQConfig, SubscriptionConfig
from tests.harness import get_free_port
from tests.harness.ports import HOST

LIST_TOPOLOGY_EXPRESSION = """
erlang:phash2([lists:sort(List) || List <- [
    rabbit_amqqueue:list_names(), rabbit_exchange:list_names(), rabbit_binding:list(<<"/">>)
]])
"""


@pytest.fixture
def validate(broker):
    """`validate(url, **overrides)` returns the error or the warnings as text, for the queue `orders`."""
    fields = {"subject": "orders", "endpoint": f"http://{HOST}:{get_free_port()}/", "broker": "rabbitmq"}

    async def run_validation(url, overrides):
        async with RabbitMQBroker(SimpleNamespace(rabbitmq=RabbitMQConfig(url=url))) as client:
            try:
                info = await client.validate(SubscriptionConfig.model_validate(fields | overrides))
            except BrokerError as error:
                return f"error: {error}"
        return "; ".join(info.warnings)

    def validate_without_changes(url, **overrides):
        topology_hash = broker.server.evaluate(LIST_TOPOLOGY_EXPRESSION)
        result = asyncio.run(
            run_validation(url, {key.replace("_", "-"): value for key, value in overrides.items()})
        )
        assert broker.server.evaluate(LIST_TOPOLOGY_EXPRESSION) == topology_hash
        return result

    return validate_without_changes


def declare_exchange(broker, exchange_type, **options):
    name = f"check-{exchange_type}"
    broker.run_on_channel(
        lambda channel: channel.exchange_declare(name, exchange_type=exchange_type, **options)
    )
    return name


def test_each_missing_permission_is_reported_with_its_feature(validate, create_account):
    features = {"exchange": "amq.topic", "reply_subject": "replies", "retry": {"max-attempts": 3}}
    cases = [
        ("configure", "^(shf|replies)", "error: RabbitMQ: ACCESS_REFUSED", "'orders'"),
        ("read", "^(shf|amq)", "error: RabbitMQ: ACCESS_REFUSED", "'orders'"),
        ("write", "^(shf|amq)", "error: RabbitMQ: ACCESS_REFUSED", "'orders'"),
        ("read", "^(shf|orders)", "error: RabbitMQ: ACCESS_REFUSED", "'amq.topic'"),
        ("configure", "^orders|delays$", "error: retries cannot be stored", ".retry."),
        ("read", "^(orders|amq)", "error: retries cannot be stored", ".delays"),
        ("write", "^(shf|orders)", "error: retries cannot be stored", "'amq.default'"),
        ("configure", "^orders|delays$|ms$", "error: dead letters cannot be stored", ".dead"),
        ("configure", "^(shf|orders)", "error: replies cannot be stored", "'replies'"),
    ]
    for permission, pattern, expected_prefix, resource in cases:
        result = validate(create_account(**{permission: pattern}), **features)
        assert result.startswith(expected_prefix), (permission, pattern)
        assert resource in result

    documented_url = create_account(
        "^(shf[.]|orders|replies)", "^(shf[.]|amq.default|orders)", "^(shf[.]|orders|amq.topic)"
    )
    assert validate(documented_url, **features) == ""


def test_existing_queue_needs_only_read_permission_without_retries(validate, broker, create_account):
    broker.declare_queue("orders", {"x-queue-type": "quorum"})
    url = create_account("^$", "^$", "^orders$")

    assert validate(url, strategy="fire-forget") == ""
    assert validate(url, strategy="fire-forget", rate_limit="1/1h").startswith("error: the rate state")


def test_queue_limit_and_resource_alarm_are_errors(validate, broker, monkeypatch):
    broker.declare_queue("orders", {"x-queue-type": "quorum"})
    broker.server.evaluate('rabbit_vhost_limit:set(<<"/">>, [{<<"max-queues">>, 1}], <<"test">>)')
    try:
        assert "queue limit" in validate(broker.url)
    finally:
        broker.server.evaluate('rabbit_vhost_limit:clear(<<"/">>, <<"test">>)')

    monkeypatch.setattr("shf.brokers.rabbitmq.probes.PUBLISH_PROBE_TIMEOUT", 0.5)
    broker.server.evaluate("rabbit_alarm:set_alarm({{resource_limit, disk, node()}, []})")
    try:
        assert "alarm" in validate(broker.url)
    finally:
        broker.server.evaluate("rabbit_alarm:clear_alarm({resource_limit, disk, node()})")


def test_wildcard_binding_key_is_reported_unless_exchange_is_known_to_match_it(
    validate, broker, create_account
):
    direct, topic = declare_exchange(broker, "direct", auto_delete=True), declare_exchange(broker, "topic")
    broker.declare_queue("orders", {"x-queue-type": "quorum"})
    broker.run_on_channel(lambda channel: channel.queue_bind("orders", topic, "#"))
    restricted_url = create_account(configure="^shf")

    assert "is a direct exchange" in validate(broker.url, exchange=direct)
    assert "is a direct exchange" in validate(broker.url, exchange=direct, routing_key="order.*")
    assert "is a direct exchange" in validate(restricted_url, exchange="amq.direct")
    assert "may not read the type" in validate(restricted_url, exchange=topic)
    assert validate(restricted_url, exchange=topic, routing_key="#") == ""
    assert validate(broker.url, exchange=direct, routing_key="order#1") == ""
    assert validate(broker.url, exchange=topic) == ""


def test_daemon_uses_second_url_and_warns_of_direct_exchange_without_routing_key(system, endpoint, shf):
    closed_address = f"{HOST}:{get_free_port()}"
    system.forwarder = {"rabbitmq": {"url": [f"amqp://shop:s3cret@{closed_address}", system.broker.url]}}
    system.publish([b"order"])

    daemon = system.drain(exchange="amq.direct")
    check = shf.run("check", "--connect")

    assert endpoint.bodies == [b"order"]
    assert "amq.direct is a direct exchange" in daemon.output
    assert f"not available for failover: RabbitMQ at {closed_address}: connection refused" in check.output
    assert "s3cret" not in daemon.output + check.output


def test_error_names_cause_of_each_url(validate, broker):
    closed_address = f"{HOST}:{get_free_port()}"

    result = validate([f"amqp://{closed_address}", broker.url.replace("//", "//nobody:wrong@")])

    assert f"{closed_address}: connection refused" in result
    assert f"{broker.server.port} refused the user and password" in result
