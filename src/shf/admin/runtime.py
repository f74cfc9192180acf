"""The admin server's interface to the daemon that it runs in."""

from collections.abc import Mapping
from typing import Protocol

from shf.brokers.base import Broker
from shf.config import ForwarderConfig, SubscriptionConfig
from shf.delivery.stats import DeliveryStats
from shf.delivery.status import WorkerStatus


class SubscriptionRuntime(Protocol):
    subscription: SubscriptionConfig
    stats: DeliveryStats
    is_stopping: bool

    @property
    def is_paused(self) -> bool: ...

    @property
    def is_ready(self) -> bool: ...

    @property
    def lost_count(self) -> int: ...

    def get_status(self) -> WorkerStatus: ...

    def set_paused(self, is_paused: bool) -> None:
        """Pause or resume. Raises OSError or ConfigError if the next worker cannot be created."""


class DaemonRuntime(Protocol):
    config: ForwarderConfig
    has_reload_failed: bool

    @property
    def supervisors(self) -> Mapping[str, SubscriptionRuntime]:
        """By subscription name."""

    @property
    def brokers(self) -> Mapping[str, Broker]:
        """By broker kind."""
