"""The `retry` block."""

from typing import Annotated, Literal

from pydantic import Field

from shf.config.schema.base import ConfigModel
from shf.config.schema.values import (
    ALLOW_NONE,
    CASE_INSENSITIVE,
    Count,
    Number,
    PositiveDuration,
    parse_text_with,
)


class RetryConfig(ConfigModel):
    max_attempts: Annotated[Count | None, ALLOW_NONE] = Field(
        None,
        description="The number of attempts, including the first, after which a message is dead-lettered. "
        "If unset or `none`, retries are unlimited, so no message leaves the queue undelivered by default.",
    )
    max_age: Annotated[PositiveDuration | None, ALLOW_NONE] = Field(
        None,
        description="A message that fails this long after it was published is dead-lettered, even during "
        "an outage. If unset or `none`, there is no age limit.",
    )
    backoff: Annotated[Literal["exponential", "fixed", "polynomial"], CASE_INSENSITIVE] = Field(
        "exponential",
        description="`exponential`, `fixed` (always `initial`) or `polynomial` (`initial` plus "
        "attempt^`power` seconds). Exponential backoff recovers quickly from a transient failure, and "
        "reduces the load on an overloaded endpoint.",
    )
    initial: PositiveDuration = Field(
        1.0, description="The first retry delay. Most transient failures end within a second."
    )
    max: PositiveDuration = Field(
        300.0,
        description="The maximum delay from backoff or `Retry-After`. "
        "With the default, every waiting message is retried within five minutes of a fix.",
    )
    factor: Number = Field(
        2.0,
        ge=1,
        description="The multiplier of exponential backoff. The defaults reach `max` in ten attempts.",
    )
    power: Number = Field(
        4.0, gt=0, le=100, description="The exponent of polynomial backoff. 4 gives 1, 16, 81, 256 seconds."
    )
    jitter: Number = Field(
        0.2,
        ge=0,
        le=1,
        description="The fraction by which each delay varies at random, "
        "so that messages that failed together are not retried together.",
    )
    schedule: Annotated[tuple[PositiveDuration, ...], parse_text_with(lambda text: text.split(","))] = Field(
        (), description="Explicit delays that replace backoff, such as `[5s, 1m, 1h]`. The last one repeats."
    )
