"""The `dead-letter` block."""

from typing import Annotated

from pydantic import Field

from shf.config.schema.base import ConfigModel
from shf.config.schema.values import ALLOW_NONE, Duration, Size, Statuses, require_min_duration


class DeadLetterConfig(ConfigModel):
    on_status: Statuses = Field(
        frozenset(),
        description="Statuses that dead-letter a message without a retry, such as `[400, 422]`. "
        "Empty by default, because a broken deployment can return any status for a valid message.",
    )
    max_age: Annotated[Annotated[Duration, require_min_duration(1)] | None, ALLOW_NONE] = Field(
        None,
        description="A running daemon deletes older dead letters. If unset or `none`, they are kept, as each "
        "is a message that was never delivered.",
    )
    max_bytes: Annotated[Size | None, ALLOW_NONE] = Field(
        None,
        description="NATS only: the size at which the dead-letter store rejects new dead letters, whose "
        "messages then stay unacked. If unset, only the server's limits apply.",
    )
