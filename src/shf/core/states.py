"""The states that `shf status`, the page and `shf_subscription_state` report."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, Self

type Severity = Literal["good", "slow", "bad"]


class WorkerState(StrEnum):
    """The values are part of the JSON output and of metric labels."""

    severity: Severity

    def __new__(cls, value: str, severity: Severity = "bad") -> Self:
        state = str.__new__(cls, value)
        state._value_, state.severity = value, severity
        return state

    RUNNING = "running", "good"
    IDLE = "idle", "good"

    AT_CONCURRENCY = "at concurrency", "slow"
    PAUSED = "paused", "slow"
    RATE_LIMITED = "rate limited", "slow"
    RECOVERING = "recovering", "slow"
    RESTARTING = "restarting", "slow"
    RETRY_AFTER = "told to wait", "slow"
    STANDBY = "standby", "slow"
    STARTING = "starting", "slow"
    STOPPING = "stopping", "slow"
    TAKING_OVER = "taking over", "slow"
    UNKNOWN = "unknown", "slow"
    WAITING = "waiting", "slow"

    BLOCKED = "blocked"
    BROKER_BLOCKED = "broker blocked"
    BROKER_ERROR = "broker error"
    BROKER_UNREACHABLE = "broker unreachable"
    CANNOT_CONNECT = "cannot attach"
    CRASHED = "crashed"
    DEAD_LETTER_STORE_REFUSING = "dead-letter store refusing"
    ENDPOINT_DOWN = "endpoint down"
    FAILING = "failing"
    NO_FILE_DESCRIPTOR = "no file descriptor"
    NO_TOKEN = "no oauth2 token"
    REPLY_NOT_STORED = "reply not stored"
    REQUEST_INDEX_UNAVAILABLE = "request index not read"
    RETRIES_REFUSED = "retries refused"
    TOO_MANY_RETRIES = "too many retries"
    UNREADABLE_RECORDS = "unreadable records"


@dataclass(frozen=True, slots=True)
class Blocker:
    """Why a subscription is not delivering, or not at full speed."""

    state: WorkerState
    reason: str
