"""Parse actions that build the syntax tree from the tokens of pyhocon's grammar."""

import json
import re
from contextvars import ContextVar

from pyparsing import ParseResults

from shf.config.hocon.patterns import KEY, QUOTED, SCALAR
from shf.config.hocon.syntax import (
    MAX_DEPTH,
    MAX_DEPTH_MESSAGE,
    Array,
    Include,
    Member,
    Object,
    Position,
    Scalar,
    Substitution,
    Value,
)

_PART_PATTERN = re.compile(rf"{SCALAR}|\$\{{(?P<optional>\??)(?P<name>[^}}]+)\}}(?P<space>[ \t]*+)")

# A context variable, because pyparsing passes only the text and the offset to a parse action.
current_source_name = ContextVar[str]("current_source_name")


def create_position(text: str, offset: int) -> Position:
    return Position(current_source_name.get(), text, offset)


def build_substitution(
    name: str, is_optional: bool, trailing_space: str, text: str, offset: int
) -> Substitution:
    name, position = name.strip(), create_position(text, offset)
    if not re.fullmatch(KEY, name):
        raise position.create_error(
            "write a variable as ${NAME}; for a default, write key = default, then key = ${?NAME}"
        )
    return Substitution(name, _split_key(name, position), is_optional, trailing_space, position)


def build_member(text: str, offset: int, tokens: ParseResults) -> Member:
    """Build a member from the tokens `key, object` or `key, operator, value`."""
    key, position = tokens[0], create_position(text, offset)
    parts = [tokens[1]] if isinstance(tokens[1], Object) else tokens[2].parts
    return Member(_split_key(key, position), Value(parts, position), is_append=tokens[1] == "+=")


def build_simple_member(text: str, offset: int, tokens: ParseResults) -> Member:
    """Build a member from the groups `key`, `prefix` (up to the value) and `value` (a concatenation)."""
    position = create_position(text, offset)
    parts = build_concatenation(text, offset + len(tokens["prefix"]), len(tokens["value"]))
    return Member(_split_key(tokens["key"], position), Value(parts, position))


def build_concatenation(text: str, offset: int, length: int) -> list[Scalar | Substitution | Array | Object]:
    """Build the parts of the `length` characters at `offset`, which must match `CONCATENATION`."""
    return [
        build_substitution(match["name"], bool(match["optional"]), match["space"], text, match.start())
        if match["name"]
        else _build_scalar(match[0], create_position(text, match.start()))
        for match in _PART_PATTERN.finditer(text, offset, offset + length)
    ]


def build_value(text: str, offset: int, tokens: ParseResults) -> Value:
    for token in tokens:
        if isinstance(token, Include):
            raise token.position.create_error(
                'an include must be inside a block: write { include "file.conf" }'
            )
    return Value(list(tokens), create_position(text, offset))


def build_array(tokens: ParseResults) -> Array:
    for item in tokens:
        # HOCON would merge the two objects, which silently drops a subscription.
        if sum(isinstance(part, Object) for part in item.parts) > 1:
            raise item.position.create_error(
                "two blocks in a list have no separator: put a comma or a new line between them"
            )
    return Array([item for item in tokens if item.parts])


def build_object(tokens: ParseResults) -> Object:
    return Object(list(tokens))


def _build_scalar(token: str, position: Position) -> Scalar:
    literal = token.rstrip(" \t")
    return Scalar(_unquote(literal, position), literal.startswith('"'), token[len(literal) :], position)


def _split_key(key: str, position: Position) -> tuple[str, ...]:
    """Split `a."b.c".d` into `("a", "b.c", "d")`."""
    segments = re.findall(rf'{QUOTED}|[^."]+', key)
    if len(segments) > MAX_DEPTH:
        raise position.create_error(MAX_DEPTH_MESSAGE)
    return tuple(_unquote(segment, position) for segment in segments)


def _unquote(literal: str, position: Position) -> str:
    if literal.startswith('"""'):
        return literal[3:-3]
    if literal.startswith("'"):
        raise position.create_error("HOCON has no single quotes: write double quotes")
    if not literal.startswith('"'):
        return literal
    try:
        text: str = json.loads(literal, strict=False)
        text.encode()  # Rejects an unpaired surrogate.
    except ValueError:
        raise position.create_error(
            r"invalid escape sequence: in quotes, write \\ for a literal backslash"
        ) from None
    return text
