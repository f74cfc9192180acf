import pytest

from shf.config import ConfigError, parse_config


def parse_subscriptions(*blocks):
    items = ", ".join(
        f'{{ subject = orders, endpoint = "http://localhost:1/", {block} }}' for block in blocks
    )
    text = f'forwarder {{ nats.url = "nats://localhost:1", subscriptions = [{items}] }}'
    return parse_config(text).subscriptions


@pytest.mark.parametrize(
    ("blocks", "expected_names"),
    [
        (["durable-name = a", "durable-name = b"], ["orders@a", "orders@b"]),
        (["queue-group = a", "queue-group = b"], ["orders@a", "orders@b"]),
        (
            ["durable-name = a, queue-group = x", "durable-name = b, queue-group = y"],
            ["orders@a@x", "orders@b@y"],
        ),
        (["durable-name = a", "durable-name = b, name = audit"], ["orders", "audit"]),
    ],
)
def test_derived_names_are_distinct_and_keep_each_consumer_position(blocks, expected_names):
    subscriptions = parse_subscriptions(*blocks)

    assert [subscription.name for subscription in subscriptions] == expected_names
    assert [subscription.storage_id for subscription in subscriptions] == [
        parse_subscriptions(block)[0].storage_id for block in blocks
    ]


def test_subscriptions_with_one_identity_are_refused():
    with pytest.raises(ConfigError, match="has the same name"):
        parse_subscriptions("durable-name = a", "durable-name = a", "durable-name = b")


def test_written_name_cannot_take_the_consumer_position_of_a_derived_one():
    with pytest.raises(ConfigError, match="would share its consumer position"):
        parse_subscriptions(
            "durable-name = a", "durable-name = b", "durable-name = a, name = orders, subject = x"
        )


def test_subject_list_is_dumped_as_written(build_subscription):
    assert build_subscription('name = n, subject = [a, "b.*"]').dump_effective()["subject"] == ["a", "b.*"]
    assert build_subscription("subject = [a]").dump_effective()["subject"] == "a"


@pytest.mark.parametrize(
    ("keys", "forwarder", "expected_text"),
    [
        ("subject = [a, b]", "", "add name"),
        ("name = n, subject = []", "", "one subject or a list"),
        ("name = n, subject = [a, [b]]", "", "one subject or a list"),
        ('name = n, subject = [a.b, "a.*"]', "", "a.b and a.* overlap"),
        ('name = n, subject = [a, "b c"]', "", "no spaces"),
        ("name = n, subject = [a, b]", 'redis.url = "redis://localhost:1"', "a list only on NATS"),
    ],
)
def test_invalid_subject_list_is_refused(get_errors, keys, forwarder, expected_text):
    (error,) = get_errors(keys, forwarder)

    assert expected_text in error
