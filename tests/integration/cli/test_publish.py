"""`shf publish`."""

from tests.harness import SystemUnderTest


def test_argument_is_published_with_headers(system):
    system.configure()
    system.shf.run("publish", system.NAME, "héllo", "-H", "Content-Type: text/plain")
    system.drain()
    (request,) = system.endpoint.requests
    assert (request.body, request.headers["content-type"]) == ("héllo".encode(), "text/plain")


def test_stdin_is_published_as_one_unmodified_message(system):
    system.configure()
    system.shf.run("publish", system.NAME, stdin=bytes(range(256)))
    system.drain()
    assert system.endpoint.bodies == [bytes(range(256))]


def test_lines_are_published_in_order_without_bom_or_crlf(system):
    lines = [b"line %d" % number for number in range(1200)]
    system.configure(concurrency=1)
    process = system.shf.run(
        "publish", system.NAME, "--lines", stdin=b"\xef\xbb\xbf" + b"\r\n\r\n".join(lines)
    )
    system.drain()
    assert process.stdout == "Published 1,200 messages.\n"
    # RabbitMQ may reorder messages while the prefetch changes.
    normalize_order = list if system.broker.has_sequence else sorted
    assert normalize_order(system.endpoint.bodies) == normalize_order(lines)


def test_missing_stream_is_created_and_wildcard_requires_subject(nats, endpoint, shf):
    system = SystemUnderTest(nats, endpoint, shf, subject="shop.*")
    system.configure()
    for subject_arguments in [], ["--subject", "other.paid"], ["--subject", "shop.a\r\nPUB"]:
        assert "--subject" in shf.run("publish", system.NAME, "x", *subject_arguments, expect=1).stderr
    shf.run("publish", system.NAME, "x", "--subject", "shop.paid")
    system.drain()
    assert [request.headers["stan-subject"] for request in endpoint.requests] == ["shop.paid"]


def test_oversized_message_is_rejected_with_server_limit(nats, endpoint, shf):
    system = SystemUnderTest(nats, endpoint, shf)
    system.configure()
    process = shf.run("publish", system.NAME, "-H", "A: b", stdin=bytes(nats.max_payload), expect=1)
    assert f"max_payload of {nats.max_payload}" in process.stderr


def test_lines_option_rejects_nats_msg_id_header(shf):
    assert "Nats-Msg-Id" in shf.run("publish", "orders", "--lines", "-H", "nats-msg-id: 1", expect=2).stderr
