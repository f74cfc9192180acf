"""The time source of the delivery core, which tests replace with virtual time."""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Clock:
    monotonic: Callable[[], float] = time.monotonic
    unix_time: Callable[[], float] = time.time
    """For timestamps that are stored, or compared with another process's."""


SYSTEM_CLOCK = Clock()
