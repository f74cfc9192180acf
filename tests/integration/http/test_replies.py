"""A healthy response is published as a reply before its message is acked."""

from tests.harness import Response
from tests.harness.endpoint import ENDLESS, HANG


def build_reply_subscriptions(system, **overrides):
    """Return a subscription that publishes replies, and one that forwards them to the endpoint."""
    reply_subject = system.broker.create_subject()
    reply_subscription = system.build_subscription(
        name="replies", subject=reply_subject, headers=["Shf-Status"]
    )
    return system.build_subscription(reply_subject=reply_subject, **overrides), reply_subscription


def test_response_is_published_completely_or_dead_lettered(system, endpoint):
    response_body = bytes(range(256)) * 1000
    responses = {
        b"request": Response(201, response_body, {"Content-Type": "image/png"}),
        b"oversized": Response(200, ENDLESS),
    }
    endpoint.respond = lambda request: responses.get(request.body, 200)
    system.publish(list(responses))

    daemon = system.start(*build_reply_subscriptions(system))

    endpoint.wait_for_delivery([response_body])
    assert "reply too large" in daemon.wait_for_log("dead letter")["reason"]
    system.wait_until_finished()
    (reply,) = (request for request in endpoint.requests if request.body not in responses)
    assert (reply.headers["content-type"], reply.headers["shf-status"]) == ("image/png", "201")


def test_reply_survives_broker_outage_without_resending_request(nats_system, nats, endpoint):
    endpoint.respond = HANG
    nats_system.publish([b"request"])
    daemon = nats_system.start(*build_reply_subscriptions(nats_system, timeout="30s"))
    endpoint.wait_for_requests(1)

    nats.stop()
    endpoint.release()
    daemon.wait_for_log("reply waits for the broker")
    nats.start()

    endpoint.wait_for_delivery([b""])
    nats_system.wait_until_finished()
    assert endpoint.bodies == [b"request", b""]


def test_reply_over_broker_size_limit_is_dead_lettered(nats_system, nats, endpoint):
    endpoint.respond = Response(200, b"x" * (nats.max_payload + 2**20))
    nats_system.publish([b"request"])

    daemon = nats_system.drain(reply_subject="no.stream.yet", max_reply_bytes="64MiB")

    assert "max_payload" in daemon.wait_for_log("dead letter")["reason"]
