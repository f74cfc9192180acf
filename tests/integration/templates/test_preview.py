"""`shf preview`, which needs no broker."""

import pytest

from tests.harness import Response, get_free_port


@pytest.fixture
def preview(shf, endpoint):
    subscription = {
        "name": "orders",
        "subject": "orders.*",
        "endpoint": endpoint.url + "/{{ json.id }}?key=query-secret",
        "filter": "json.id != 0",
        "headers": {"X-Api-Key": "header-secret"},
        "body": {"subject": "{{ subject }}", "token": "body-secret"},
        "dead_letter": {"on_status": [422]},
    }
    shf.configure({"nats": {"url": f"nats://127.0.0.1:{get_free_port()}"}, "subscriptions": [subscription]})
    return lambda *arguments, **options: (
        shf.run("preview", "orders", "--subject", "orders.paid", *arguments, **options).stdout
    )


def test_request_is_printed_masked_and_not_sent(preview, endpoint):
    output = preview(stdin=b'{"id": "a b"}')

    assert output.startswith(f"POST {endpoint.url}/a%20b?***\n")
    assert '{"subject":"orders.paid","token":"***"}' in output
    assert "secret" not in output
    assert endpoint.requests == []


@pytest.mark.parametrize(
    ("data", "exit_code", "expected_text"),
    [('{"id": 0}', 0, "filter is false"), ("{}", 1, "json.id != 0: shf would store a dead letter")],
)
def test_message_without_request_is_explained(preview, data, exit_code, expected_text):
    assert expected_text in preview(data, expect=exit_code)


@pytest.mark.parametrize(
    ("status", "exit_code", "action"), [(200, 0, "ack"), (422, 1, "store a dead letter"), (500, 1, "retry")]
)
def test_send_shows_the_response_and_the_settlement(preview, endpoint, status, exit_code, action):
    endpoint.respond = Response(status, b"echo header-secret \x1b[2J")

    output = preview('{"id": 1}', "--send", expect=exit_code)

    assert "echo *** \\x1b[2J" in output
    assert f"status {status}: shf would {action}" in output
    assert endpoint.bodies == [b'{"subject":"orders.paid","token":"body-secret"}']
