"""The `ordering` key: which messages must be delivered in stream order."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import PlainValidator

from shf.config.schema.values import serialize_as


@dataclass(frozen=True, slots=True)
class OrderingConfig:
    """`kind` is `none`, `strict`, `subject`, `header` or `json`. An instance is falsy if `kind` is `none`."""

    kind: str = "none"
    argument: str = ""
    """The header's name, or the dotted path in the payload."""

    def __bool__(self) -> bool:
        return self.kind != "none"

    def __str__(self) -> str:
        return f"{self.kind}:{self.argument}" if self.argument else self.kind


def _parse_ordering(value: object) -> OrderingConfig:
    kind, colon, argument = (part.strip() for part in str(value).partition(":"))
    if not colon and kind.lower() in ("none", "strict", "subject"):
        return OrderingConfig(kind.lower())
    if kind.lower() in ("header", "json") and argument and argument.isprintable():
        return OrderingConfig(kind.lower(), argument)
    raise ValueError('must be none, strict, subject, "header:NAME" or "json:PATH"')


OrderingField = Annotated[OrderingConfig, PlainValidator(_parse_ordering), serialize_as(str)]
