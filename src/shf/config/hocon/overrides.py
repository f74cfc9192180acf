"""Every override of pyhocon's internals, and the only module that imports pyhocon.

pyhocon's grammar is correct, but the values that it builds are not: it reads `5m.candles` as a duration,
loses values across `+=` and `${?X}`, is slow with many substitutions and quotes secrets in its errors.
`ConfigParser.parse` rebuilds the grammar from its module's globals on every call, so replacing those
globals makes it build shf's syntax tree instead.

tests/unit/config/test_pyhocon_overrides.py fails when pyhocon changes anything that is overridden here.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import pyparsing
from pyhocon import config_parser
from pyparsing import ParserElement

from shf.config.hocon.builders import (
    build_array,
    build_concatenation,
    build_member,
    build_object,
    build_simple_member,
    build_substitution,
    build_value,
    create_position,
)
from shf.config.hocon.patterns import COMMENT, CONCATENATION, KEY
from shf.config.hocon.syntax import Array, Include, Object, Position


def parse_with_pyhocon(text: str) -> Object | Array:
    """Parse `text` without resolving includes or substitutions. Raises pyparsing's exceptions."""
    root: Object | Array = config_parser.ConfigParser.parse(
        _TabPreservingString(text), resolve=False, unresolved_value=config_parser.NO_SUBSTITUTION
    )
    return root


class _TabPreservingString(str):
    """Stops pyparsing from expanding the tabs in its input, which it does even inside quotes."""

    def expandtabs(self, tabsize: Any = 8) -> str:
        return self


class _IncludeTarget(str):
    """Replaces ConfigQuotedString: the quoted argument of an include, with its position."""

    position: Position

    def __new__(cls, value: str, trailing_space: str, text: str, offset: int) -> _IncludeTarget:
        target = super().__new__(cls, value)
        target.position = create_position(text, offset)
        return target

    @property
    def value(self) -> _IncludeTarget:
        return self


def _reject_include(target: _IncludeTarget, **_: object) -> NoReturn:
    raise target.position.create_error('only files can be included: write include "file.conf"')


class _IncludeFactory:
    """Replaces ConfigFactory: returns an `Include` node where pyhocon would read a file."""

    @staticmethod
    def parse_file(target: _IncludeTarget, required: bool, **_: object) -> list[Include]:
        return [Include(str(target), required, target.position)]

    parse_URL = staticmethod(_reject_include)  # noqa: N815


# The grammar tries dozens of alternatives on each line, so these elements match the most common forms first.


def _create_concatenation_element(lookahead: str = "") -> ParserElement:
    return pyparsing.Regex(CONCATENATION + lookahead).set_parse_action(
        lambda text, offset, tokens: build_concatenation(text, offset, len(tokens[0]))
    )


def _create_member_element(fallback: ParserElement) -> ParserElement:
    prefix = rf"(?P<prefix>(?P<key>{KEY})[ \t]*[=:][ \t]*+)"
    simple_member = pyparsing.Regex(rf"{prefix}(?P<value>{CONCATENATION})(?:[,\n][, \t\n]*|(?=\}}))")
    return simple_member.set_parse_action(build_simple_member) | _add_builder(fallback, build_member)


def _create_value_element(fallback: ParserElement) -> ParserElement:
    return _add_builder(_create_concatenation_element(lookahead=r"(?=[,\n\]])") | fallback, build_value)


def _add_builder(element: ParserElement, builder: Callable[..., Any]) -> ParserElement:
    return pyparsing.TokenConverter(element).set_parse_action(builder)


def _create_word_element(characters: str) -> ParserElement:
    is_key = "a" in characters  # The grammar's other words are sequences of separators.
    return pyparsing.Regex(KEY) if is_key else pyparsing.Word(characters)


def _create_keyword_element(keyword: str, caseless: bool = False) -> ParserElement:
    return pyparsing.NoMatch() if keyword in ("true", "false", "null") else pyparsing.Keyword(keyword)


def _create_regex_element(pattern: str, flags: int = 0) -> ParserElement:
    # pyhocon's patterns for numbers and unquoted strings would accept text that CONCATENATION rejects.
    is_scalar = pattern.startswith(("[+-]", "(?:[^^"))
    return pyparsing.NoMatch() if is_scalar else pyparsing.Regex(pattern, flags)


def _create_suppress_element(element: str | ParserElement) -> ParserElement:
    is_bracket = isinstance(element, str)  # Otherwise it is a comment.
    return pyparsing.Suppress(element if is_bracket else pyparsing.Regex(rf"[\n,]*+[ \t]*+{COMMENT}"))


MODULE_OVERRIDES: dict[str, object] = {
    "get_period_expr": _create_concatenation_element,  # The grammar tries durations before other scalars.
    "Group": _create_member_element,
    "ConcatenatedValueParser": _create_value_element,
    "ListParser": lambda items: _add_builder(items, build_array),
    "ConfigTreeParser": lambda members, root=False: _add_builder(members, build_object),
    "ConfigSubstitution": build_substitution,
    "Word": _create_word_element,
    "QuotedString": lambda *_, **__: pyparsing.NoMatch(),  # KEY matches quoted keys too.
    "Keyword": _create_keyword_element,
    "Regex": _create_regex_element,
    "Suppress": _create_suppress_element,
    "SkipTo": lambda _line_end: pyparsing.Regex(".*"),
    "ConfigQuotedString": _IncludeTarget,
    "ConfigFactory": _IncludeFactory,
    "ConfigInclude": lambda includes: includes,
    "glob": lambda pattern, recursive: [pattern],
}

vars(config_parser).update(MODULE_OVERRIDES)
config_parser.ConfigParser.resolve_package_path = _reject_include
