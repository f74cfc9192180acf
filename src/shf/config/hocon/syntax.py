"""The syntax tree of a HOCON document, before includes and substitutions are resolved."""

from dataclasses import dataclass
from typing import Self

from shf.config.errors import ConfigError

MAX_DEPTH = 20
MAX_DEPTH_MESSAGE = f"nested more than {MAX_DEPTH} deep: flatten it"


@dataclass(frozen=True, slots=True, repr=False)
class Position:
    """A character offset in `text`. It has no generated repr, because `text` may contain secrets."""

    source_name: str
    text: str
    offset: int

    def __str__(self) -> str:
        line = self.text.count("\n", 0, self.offset) + 1
        column = self.offset - self.text.rfind("\n", 0, self.offset)
        return f"{self.source_name}, line {line}, column {column}"

    def create_error(self, message: str) -> ConfigError:
        return ConfigError([f"{self}: {message}"])


@dataclass(frozen=True, slots=True)
class Scalar:
    """A string. Numbers and booleans stay strings too, which preserves a name such as 007 or 1.10."""

    text: str
    is_quoted: bool
    trailing_space: str
    position: Position


@dataclass(frozen=True, slots=True)
class Substitution:
    """`${name}`, or `${?name}` if `is_optional`."""

    name: str
    path: tuple[str, ...]
    is_optional: bool
    trailing_space: str
    position: Position


@dataclass(frozen=True, slots=True)
class Array:
    items: list[Value]


@dataclass(frozen=True, slots=True)
class Object:
    members: list[Member | Include]


@dataclass(frozen=True, slots=True)
class Value:
    """A value concatenation: adjacent parts that the resolver joins."""

    parts: list[Scalar | Substitution | Array | Object]
    position: Position


@dataclass(frozen=True, slots=True)
class Member:
    """`a.b = value`, or `a.b += value` if `is_append`."""

    path: tuple[str, ...]
    value: Value
    is_append: bool = False


@dataclass(frozen=True, slots=True)
class Include:
    pattern: str
    is_required: bool
    position: Position


class UnquotedText(str):
    """A value that was written without quotes, and so is a number or a boolean where JSON is expected."""

    __slots__ = ()


class SubstitutedText(str):
    """A value in which a variable has text that looks like a template's tag, as a password may."""

    __slots__ = ("template_source",)

    template_source: str

    @classmethod
    def create(cls, text: str, template_source: str) -> Self:
        instance = cls(text)
        instance.template_source = template_source
        return instance


def get_template_source(text: str) -> str:
    """Return `text` as a template in which the values of variables are constants."""
    return text.template_source if isinstance(text, SubstitutedText) else text
