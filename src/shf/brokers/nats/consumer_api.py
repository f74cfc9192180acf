"""Builds the requests of the JetStream consumer API, and reads its responses."""

from collections.abc import Sequence

from shf.brokers.base import Backlog
from shf.brokers.nats.api import INACTIVE_THRESHOLD_OVER_LIMIT_CODE, ApiError, JetStreamApi
from shf.brokers.nats.codec import Json
from shf.config import SubscriptionConfig
from shf.core.states import Blocker, WorkerState


def get_consumer_name(subscription: SubscriptionConfig) -> str:
    """Return the name of the consumer on both the source stream and the replay stream."""
    return f"shf_{subscription.storage_id}"


def parse_backlog(info: Json) -> Backlog:
    return Backlog(info["num_pending"], info["num_ack_pending"])


def get_ack_floor(info: Json) -> int:
    """Return the stream sequence up to which the consumer has no unacked or undelivered message."""
    key = "ack_floor" if info["num_ack_pending"] else "delivered"
    return int(max(info[key]["stream_seq"], info["config"].get("opt_start_seq", 1) - 1))


def get_pause(info: Json) -> Blocker | None:
    if not info.get("paused"):
        return None
    command = f"nats consumer resume {info['stream_name']} {info['name']}"
    return Blocker(WorkerState.PAUSED, f"on the server, until {info['config']['pause_until']} or `{command}`")


def get_consumer_warnings(info: Json) -> list[str]:
    pause = get_pause(info)
    return [f"the consumer is paused {pause.reason}"] if pause else []


def build_filter_config(subjects: Sequence[str]) -> Json:
    return {"filter_subjects": list(subjects)} if len(subjects) > 1 else {"filter_subject": subjects[0]}


def get_filter_subjects(config: Json) -> list[str]:
    return config.get("filter_subjects") or [config.get("filter_subject") or ">"]


def get_create_operation(stream_name: str, name: str, subjects: Sequence[str]) -> str:
    operation = f"CONSUMER.CREATE.{stream_name}.{name}"
    # A single filter is repeated in the API subject, where permissions can restrict it.
    return f"{operation}.{subjects[0]}" if len(subjects) == 1 and subjects[0] != ">" else operation


async def put_consumer(api: JetStreamApi, stream_name: str, name: str, config: Json) -> Json:
    """Create or update the consumer `name`, and return its info."""
    operation = get_create_operation(stream_name, name, get_filter_subjects(config))
    try:
        return await api.call(operation, {"stream_name": stream_name, "config": config})
    except ApiError as error:
        if error.code != INACTIVE_THRESHOLD_OVER_LIMIT_CODE or not config.get("inactive_threshold"):
            raise
    # The consumer then inherits the stream's limit.
    return await put_consumer(api, stream_name, name, config | {"inactive_threshold": 0})
