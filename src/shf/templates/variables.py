"""The variables that templates see for a message or a response."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import msgspec

from shf.core.encoding import decode
from shf.core.models import Message
from shf.templates.engine import Template
from shf.templates.errors import RenderError
from shf.templates.values import (
    ESCAPED_FLAG,
    Headers,
    JsonObject,
    contains_stand_in,
    escape_invalid_bytes,
    has_invalid_bytes,
    hide_methods,
)

# Wrapping each object is slow, so it is done only for templates that can name a method of a dict.
_DICT_METHODS = "|".join(name for name in dir(dict) if not name.startswith("_"))
_METHOD_LOOKUP_PATTERN = re.compile(rf"""[.'"](?:{_DICT_METHODS})\b(?!\s*\()|[\w\]]\[\s*[a-z]""")

_decode_json = msgspec.json.Decoder().decode


def _get_sequence(message: Message) -> int | str | None:
    sequence = message.sequence
    return int(sequence) if sequence and sequence.isdigit() else sequence


_GETTERS: dict[str, Callable[[Message], object]] = {
    "subject": attrgetter("subject"),
    "subject_tokens": lambda message: message.subject.split("."),
    "sequence": _get_sequence,
    "timestamp": attrgetter("timestamp"),
    "key": attrgetter("idempotency_key"),
    "headers": lambda message: Headers.from_pairs(message.headers),
    "text": lambda message: decode(message.payload),
}


class VariableBuilder:
    """Builds only the variables that `templates` use."""

    def __init__(self, templates: Sequence[Template]) -> None:
        names = {name for template in templates for name in template.names}
        self._getters = [(name, getter) for name, getter in _GETTERS.items() if name in names]
        self._hides_methods = any(
            template.paths is None and _METHOD_LOOKUP_PATTERN.search(template.source)
            for template in templates
        )

    def build_variables(self, message: Message) -> dict[str, Any]:
        """Return all but `json`. What the broker does not provide is undefined."""
        variables = {}
        needs_escaping = False
        for name, getter in self._getters:
            if (value := getter(message)) is not None:
                variables[name] = value
                needs_escaping |= _has_invalid_bytes(value)
        if needs_escaping:
            return {name: _escape(value) for name, value in variables.items()} | {ESCAPED_FLAG: True}
        return variables

    def add_json(self, variables: dict[str, Any], payload: bytes) -> None:
        """Leave `json` undefined if `payload` is not JSON: a template may not reach it."""
        try:
            document = _decode_json(payload)
        except ValueError, RecursionError:
            return
        if ESCAPED_FLAG in variables and contains_stand_in(document):
            raise RenderError(
                "the subject or a header is not UTF-8, and the payload has U+10FF00 to U+10FF7F"
            )
        variables["json"] = hide_methods(document) if self._hides_methods else document


def build_response_variables(status: int, headers: dict[str, str], body: bytes) -> dict[str, object]:
    response = {"status": status, "headers": Headers(headers), "text": body.decode(errors="replace")}
    with suppress(ValueError, RecursionError):
        response["json"] = _decode_json(body)
    return {"response": JsonObject(response)}


def _has_invalid_bytes(value: object) -> bool:
    if isinstance(value, str):
        return has_invalid_bytes(value)
    if isinstance(value, list | dict):
        return has_invalid_bytes("".join(dict.values(value) if isinstance(value, dict) else value))
    return False


def _escape(value: object) -> object:
    if isinstance(value, dict):
        return Headers({name: _escape(item) for name, item in dict.items(value)})
    if isinstance(value, list):
        return list(map(_escape, value))
    return escape_invalid_bytes(value) if isinstance(value, str) else value
