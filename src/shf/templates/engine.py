"""Compiles and runs templates and expressions, within limits on steps and output."""

import re
from collections.abc import Mapping, Set
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

from minijinja import Environment, TemplateError

from shf.core.timestamps import format_timestamp
from shf.templates.errors import NOT_UTF8_MESSAGE, RenderError
from shf.templates.syntax import (
    RAW_BLOCK_PATTERN,
    STRING_LITERAL_PATTERN,
    TAG_PATTERN,
    list_literals,
    redact_expression,
    require_numbers_in_comparisons,
)
from shf.templates.values import (
    ESCAPED_FLAG,
    JsonText,
    LargeIntegers,
    contains_stand_in,
    encode_json,
    hide_methods,
    may_be_inexact,
    unescape_invalid_bytes,
)

MAX_STEPS = 500_000
MAX_OUTPUT_BYTES = 16 * 2**20
PLACEHOLDER = "\0"

type Variables = Mapping[str, Any]

# The others capture or import output, which would bypass the encoding of each value.
_STATEMENT_PATTERN = re.compile(
    r"\{%[-+]?\s*(?:(?:if|elif|else|endif|for|endfor|with|endwith|raw|endraw)\b|set\b[^=|]*=)"
)
_PATH_TAG_PATTERN = re.compile(r"\{\{\s*([a-z_]+(?:\.[A-Za-z_]\w*)*)\s*}}")
_FILTER_OR_TEST_PATTERN = re.compile(r"\|\s*\w+|\bis\s+(?:not\s+)?\w+")
_OPERAND_TYPES_PATTERN = re.compile(r"tried to use \S+ operator on unsupported types (\w+ and \w+)")
# Each value may be the whole payload, and measuring one that is not a string costs as much as encoding it.
_MAX_UNMEASURED_VALUE_COUNT = 32
_MAX_DISPLAYED_TAG_LENGTH = 120
_NAME = "template"


class Template:
    """Renders to a skeleton with one `PLACEHOLDER` for each value, so that the caller can encode the values.

    Each has its own environment, as a reload compiles templates in another thread.
    """

    def __init__(self, source: str, allowed_names: Set[str]) -> None:
        """Raises ValueError for a syntax error or an unknown name."""
        if PLACEHOLDER in source:
            raise ValueError("contains a NUL character: remove it")
        self.source = source
        self._compiled_source = require_numbers_in_comparisons(source)
        self._values: list[object] = []
        self._output_length = 0
        self._has_inexact_number = False
        self._environment = environment = Environment(
            filters={"tojson": JsonText, "rfc3339": _format_rfc3339},
            debug=False,
            fuel=MAX_STEPS,
            undefined_behavior="strict",
            keep_trailing_newline=True,
            finalizer=self._collect_value,
            # No comments: `{#` is common in passwords and in CSS.
            comment_start_string="\0#",
            comment_end_string="#\0",
        )
        environment.remove_global("debug")
        try:
            environment.add_template(_NAME, self._compiled_source)
        except TemplateError as error:
            raise ValueError(f"is not a valid template: {error.detail}") from None
        self.names = environment.undeclared_variables_in_template(_NAME) - environment.globals.keys()
        if unknown_names := self.names - allowed_names:
            choices = ", ".join(sorted(allowed_names))
            # Any other name may be part of a secret.
            name = min(unknown_names) if re.fullmatch("[A-Za-z][a-z_]*", min(unknown_names)) else "***"
            raise ValueError(f"uses the unknown variable {name}: write one of {choices}")
        # MiniJinja does not report a variable that is only sliced.
        code = STRING_LITERAL_PATTERN.sub('""', " ".join(TAG_PATTERN.findall(source)))
        self.names |= allowed_names & set(re.findall(r"(?<![\w.])\w+", code))
        self._check_tags()
        self._constant_skeleton = PLACEHOLDER.join(list_literals(source))
        matches = [_PATH_TAG_PATTERN.fullmatch(tag) for tag in TAG_PATTERN.findall(source)]
        self.paths = [match[1].split(".") for match in matches if match] if all(matches) else None
        """The keys that lead to each value, if every tag is as simple as `{{ json.customer.id }}`."""

    def render(self, variables: Variables) -> tuple[str, list[object]]:
        """Return the skeleton and its values. Raises RenderError."""
        if self.paths is not None and ESCAPED_FLAG not in variables:
            # A lookup takes a fifth of the time of a rendering, which is then needed only for its error.
            try:
                return self._constant_skeleton, [reduce(getitem, path, variables) for path in self.paths]
            except KeyError, TypeError:
                pass
        if self.paths is not None:
            variables = {name: hide_methods(value) for name, value in variables.items()}
        try:
            skeleton = self._environment.render_template(_NAME, **variables)
        except TemplateError as error:
            raise RenderError(self._describe_error(error, variables)) from None
        finally:
            values, self._values, self._output_length = self._values, [], 0
        if self._has_inexact_number:
            self._has_inexact_number = False
            values = list(map(LargeIntegers(variables.get("json")).restore, values))
        return skeleton, list(map(_unescape_value, values)) if ESCAPED_FLAG in variables else values

    def _collect_value(self, value: object) -> str:
        if type(value) is str:
            self._output_length += len(value)
        else:
            self._has_inexact_number |= may_be_inexact(value)
            if len(self._values) > _MAX_UNMEASURED_VALUE_COUNT:
                self._output_length += len(encode_json(value))
        if self._output_length > MAX_OUTPUT_BYTES:
            raise RenderError(f"the output exceeds {MAX_OUTPUT_BYTES // 2**20} MiB")
        self._values.append(value)
        return PLACEHOLDER

    def _check_tags(self) -> None:
        """MiniJinja looks up a filter or a test only when it runs one."""
        for tag in TAG_PATTERN.findall(RAW_BLOCK_PATTERN.sub("", self.source)):
            if tag.startswith("{%") and not _STATEMENT_PATTERN.match(tag):
                raise ValueError(
                    f"cannot use {_format_tag(tag)}: write only if, for, with, raw and set NAME ="
                )
            for call in _FILTER_OR_TEST_PATTERN.findall(STRING_LITERAL_PATTERN.sub('""', tag)):
                with suppress(TypeError):
                    try:
                        self._environment.eval_expr(f"1 {call}")
                    except TemplateError as error:
                        if error.kind in ("UnknownFilter", "UnknownTest"):
                            raise ValueError(f"is not a valid template: {error.detail}") from None

    def _describe_error(self, error: TemplateError, variables: Variables) -> str:
        """The error's detail can quote the payload, so only its kind and the operands' types are used."""
        problem = error.message.partition(":")[0].partition(" (in ")[0]
        if error.kind == "OutOfFuel":
            problem = f"over {MAX_STEPS:,} steps"
        elif error.kind == "UndefinedError" and "json" in self.names and "json" not in variables:
            problem = "undefined value, as the body is not JSON,"
        elif match := _OPERAND_TYPES_PATTERN.fullmatch(error.detail or ""):
            problem = "undefined value" if "undefined" in match[1] else f"{problem} on {match[1]}"
        if error.range is None:
            return problem
        offset = len(self._compiled_source.encode()[: error.range[0]].decode(errors="ignore"))
        tag_pairs = zip(
            TAG_PATTERN.findall(self.source), TAG_PATTERN.finditer(self._compiled_source), strict=True
        )
        tags = (tag for tag, compiled_tag in tag_pairs if compiled_tag.end() > offset)
        return f"{problem} in {self._format_location(next(tags, ''))}"

    def _format_location(self, tag: str) -> str:
        return _format_tag(tag)


class Condition(Template):
    """An expression that is true or false. MiniJinja compiles only templates ahead of time."""

    def __init__(self, expression: str, allowed_names: Set[str]) -> None:
        if TAG_PATTERN.search(STRING_LITERAL_PATTERN.sub("", expression)):
            raise ValueError('is an expression: write it without {{ }}, such as "json.amount > 100"')
        self._expression = expression
        super().__init__("{% if " + expression + " %}1{% endif %}", allowed_names)

    def is_true(self, variables: Variables) -> bool:
        """Raises RenderError."""
        try:
            return self._environment.render_template(_NAME, **variables) == "1"
        except TemplateError as error:
            raise RenderError(self._describe_error(error, variables)) from None

    def _format_location(self, tag: str) -> str:
        return _format_tag(self._expression)


def _unescape_value(value: object) -> object:
    if isinstance(value, str):
        return unescape_invalid_bytes(value)
    if contains_stand_in(value):
        raise RenderError(NOT_UTF8_MESSAGE)
    return value


def _format_tag(tag: str) -> str:
    return " ".join(redact_expression(tag).split())[:_MAX_DISPLAYED_TAG_LENGTH]


def _format_rfc3339(unix_nanoseconds: int) -> str:
    return format_timestamp(unix_nanoseconds, "microseconds")
