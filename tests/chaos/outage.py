"""An endpoint outage with a backlog and a low `max-attempts`."""

import time
from dataclasses import dataclass

from tests.harness import generate_payloads

MAX_OUTAGE_REQUEST_COUNT = 300


@dataclass(frozen=True)
class OutageResult:
    published_count: int
    outage_request_count: int
    delivered_count: int
    dead_letter_count: int
    duplicate_count: int
    recovery_seconds: float

    def get_violations(self):
        invariants = {
            "the endpoint is only probed": self.outage_request_count < MAX_OUTAGE_REQUEST_COUNT,
            "no message is dead-lettered": self.dead_letter_count == 0,
            "every message is delivered": self.delivered_count == self.published_count,
            "no message is delivered twice": self.duplicate_count == 0,
        }
        return [invariant for invariant, holds in invariants.items() if not holds]


def run_outage(system, message_count, seconds):
    endpoint = system.endpoint
    endpoint.respond = 503  # unlike a closed port, this can count the requests
    system.publish(generate_payloads(message_count))
    # Replace the harness's short retry delays with shf's defaults.
    system.configure(system.build_subscription() | {"retry": {"max_attempts": 3}})
    system.start()

    time.sleep(seconds)
    endpoint.respond = 200
    outage_ended_at = time.monotonic()
    system.wait_until_finished(timeout=120)
    recovered_at = time.monotonic()

    delivered = endpoint.delivered
    return OutageResult(
        published_count=message_count,
        outage_request_count=len(endpoint.requests) - len(delivered),
        delivered_count=len(set(delivered)),
        dead_letter_count=len(system.list_dead_letters()),
        duplicate_count=len(delivered) - len(set(delivered)),
        recovery_seconds=round(recovered_at - outage_ended_at, 1),
    )
