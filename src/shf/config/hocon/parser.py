"""Parses HOCON text into a syntax tree."""

import re

from pyparsing import ParseBaseException

from shf.config.hocon.builders import create_position, current_source_name
from shf.config.hocon.hints import get_syntax_hint
from shf.config.hocon.overrides import parse_with_pyhocon
from shf.config.hocon.patterns import COMMENT, QUOTED, TRIPLE_QUOTED, UNQUOTED
from shf.config.hocon.syntax import MAX_DEPTH, MAX_DEPTH_MESSAGE, Object

# Finds the brackets outside strings, substitutions and comments. An unclosed quote extends to the end of its
# line, so that no text is scanned twice.
_BRACKET_PATTERN = re.compile(
    rf"{TRIPLE_QUOTED}|{QUOTED}?|\$\{{[^}}]*\}}?|{UNQUOTED}|{COMMENT}|(?P<open>[\[{{])|(?P<close>[\]}}])"
)


def parse_hocon(text: str, source_name: str) -> Object:
    """Parse `text`, whose lines must end in LF. Raises ConfigError with a position in `source_name`."""
    current_source_name.set(source_name)
    _check_nesting_depth(text)
    try:
        root = parse_with_pyhocon(text)
    except ParseBaseException as error:
        raise create_position(text, error.loc).create_error(get_syntax_hint(text[error.loc :])) from None
    except RecursionError:
        raise create_position(text, 0).create_error(MAX_DEPTH_MESSAGE) from None
    if not isinstance(root, Object):
        raise create_position(text, 0).create_error(
            "the file is a list: write keys and values, such as forwarder { ... }"
        )
    return root


def _check_nesting_depth(text: str) -> None:
    depth = 0
    for match in _BRACKET_PATTERN.finditer(text):
        depth += (match.lastgroup == "open") - (match.lastgroup == "close")
        if depth > MAX_DEPTH:
            raise create_position(text, match.start()).create_error(MAX_DEPTH_MESSAGE)
