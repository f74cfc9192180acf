from tests.harness import generate_payloads


def test_messages_that_always_get_504_become_dead_letters_after_max_wait(nats_system, endpoint):
    endpoint.respond = 504
    nats_system.publish(generate_payloads(6))

    nats_system.drain(retry={"max_attempts": 2}, outage={"max_wait": "500ms"})

    assert [dead_letter["status"] for dead_letter in nats_system.list_dead_letters()] == [504] * 6
