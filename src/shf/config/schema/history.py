"""The `history` block."""

from typing import Annotated

from pydantic import Field

from shf.config.schema.base import ConfigModel
from shf.config.schema.templates import Filter
from shf.config.schema.values import Duration, Size, require_min_duration


class HistoryConfig(ConfigModel):
    keep: Annotated[Duration, require_min_duration(1)] = Field(
        7 * 86400.0,
        description="How long a record is kept. A week covers a question that waits for a weekend.",
    )
    id: Filter = Field(
        None,
        description='An expression for the ID by which a message is looked up, such as `"json.order_id"`. If '
        "unset or undefined for a message, it is the `Idempotency-Key`.",
    )
    max_bytes: Annotated[Size, Field(ge=2**20)] = Field(
        256 * 2**20,
        description="The size at which the oldest records are deleted early. It bounds what history can take "
        "from the broker's messages.",
    )
