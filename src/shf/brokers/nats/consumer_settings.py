"""The settings that shf gives a durable consumer, compared with those that the server has."""

from collections.abc import Sequence

from shf.brokers.errors import BrokerError, NonRetryableBrokerError
from shf.brokers.nats.codec import NANOSECONDS_PER_SECOND, Json
from shf.brokers.nats.consumer_api import build_filter_config, get_filter_subjects
from shf.brokers.nats.stream import Stream

# A message that waits for its retry counts against this. At the limit, the server sends no new message.
MAX_ACK_PENDING = 200_000
# Each of these would change what is delivered, or when.
_UNEXPECTED_KEYS = "backoff", "headers_only", "filter_subject", "filter_subjects"


class ConsumerSettings:
    def __init__(self, subjects: Sequence[str], lease: float) -> None:
        self.subjects = subjects
        self.config: Json = {
            **build_filter_config(subjects),
            "ack_wait": round(lease * NANOSECONDS_PER_SECOND),
            # shf counts attempts itself. At a max_deliver limit, the server would silently skip the message.
            "max_deliver": -1,
            "max_ack_pending": MAX_ACK_PENDING,
        }

    def find_stale_keys(self, current: Json) -> list[str]:
        """Return the keys of the `current` config to update. A raised `max_ack_pending` is adopted."""
        if not 0 < current["max_ack_pending"] <= MAX_ACK_PENDING:
            self.config["max_ack_pending"] = current["max_ack_pending"]
        stale_keys = [key for key, value in self.config.items() if current.get(key) != value]
        return stale_keys + [key for key in _UNEXPECTED_KEYS if current.get(key) and key not in self.config]

    def accept_stale(self, stream: Stream, info: Json, error: BrokerError) -> str:
        """Return the warning for an update that failed with `error`, or raise if messages would be missed."""
        current = info["config"]
        subjects, filters = set(self.subjects), set(get_filter_subjects(current))
        has_equivalent_filter = filters == subjects or (
            filters == {">"} and set(stream.subjects) in (set(), subjects)
        )
        problem = f"cannot update {', '.join(self.find_stale_keys(current))} of the consumer {info['name']}"
        if not has_equivalent_filter or current["max_deliver"] > 0 or current.get("headers_only"):
            raise NonRetryableBrokerError(f"{problem}: {error}") from None
        return f"{problem}, so its current values apply: {error}"
