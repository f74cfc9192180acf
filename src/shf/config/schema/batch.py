"""The `batch` block."""

from typing import Annotated, Literal

from pydantic import Field

from shf.config.schema.base import ConfigModel
from shf.config.schema.values import CASE_INSENSITIVE, PositiveDuration, Size, Text


class BatchConfig(ConfigModel):
    max_messages: int = Field(
        100,
        ge=1,
        le=10_000,
        description="The maximum number of messages in a request. More than 100 adds little throughput.",
    )
    max_bytes: Size = Field(
        2**20,
        description="The maximum body size. A larger message is sent in a batch of one. "
        "The default is nginx's default limit.",
    )
    max_wait: PositiveDuration = Field(
        0.1,
        description="How long a partial batch waits for more messages. The default adds little latency.",
    )
    format: Annotated[Literal["json-array", "ndjson", "elasticsearch"], CASE_INSENSITIVE] = Field(
        "json-array",
        description="`json-array`, which any JSON parser reads, `ndjson`, which has one message per line, or "
        "`elasticsearch`: a bulk request, whose response settles each message separately.",
    )
    wrap_key: Text | None = Field(
        None, description="With `json-array`: the body is an object, with the array under this key."
    )
