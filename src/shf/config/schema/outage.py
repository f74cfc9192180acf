"""The `outage` block, which configures the circuit breaker."""

from typing import Annotated

from pydantic import Field

from shf.config.schema.base import ConfigModel
from shf.config.schema.values import ALLOW_NONE, Duration, Statuses, parse_text_with


class OutageConfig(ConfigModel):
    on_status: Statuses = Field(
        frozenset({*range(500, 600), 401, 403, 404, 405, 408, 410, 429}),
        description="Statuses that do not count as attempts while every message fails. "
        "The default covers a broken deployment, a wrong route and expired credentials.",
    )
    max_wait: Annotated[Duration | None, ALLOW_NONE] = Field(
        3600.0,
        description="Once a message has been failing for this long, each request that was sent counts as an "
        "attempt. Most incidents end within an hour; `none` removes the limit.",
    )


def _parse_none(text: str) -> None:
    if text.strip().lower() != "none":
        raise ValueError("must be none, or a block such as { max-wait = 10m }")


OptionalOutageConfig = Annotated[OutageConfig | None, parse_text_with(_parse_none)]
