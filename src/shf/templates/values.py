"""Passes values to MiniJinja and back without changing them."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import Any

import msgspec

from shf.core.encoding import encode
from shf.templates.errors import RenderError

# MiniJinja's strings are UTF-8, so it gets each byte that is not as one of the last private-use characters.
_STAND_INS = range(0x10FF00, 0x10FF80)
_SURROGATES = range(0xDC80, 0xDD00)
_TO_STAND_INS = dict(zip(_SURROGATES, _STAND_INS, strict=True))
_FROM_STAND_INS = dict(zip(_STAND_INS, _SURROGATES, strict=True))
_STAND_IN_PATTERN = re.compile("[\U0010ff00-\U0010ff7f]")
_SURROGATE_PATTERN = re.compile("[\udc80-\udcff]")
# MiniJinja converts a larger integer to a float.
MAX_EXACT_INTEGER = 2.0**127
ESCAPED_FLAG = "_is_escaped"
"""Among the variables if their invalid bytes are escaped."""


class JsonText:
    """The result of `tojson`, which no format encodes as a JSON string again."""

    __slots__ = ("_value",)

    def __init__(self, value: object) -> None:
        self._value = value

    def __str__(self) -> str:
        return encode_json(self).decode()


class JsonObject(dict[str, Any]):
    """MiniJinja looks up a missing key as an attribute next, so `json.items` would be a method of a dict."""

    _missing_key: object = None

    def __missing__(self, key: str) -> Any:
        self._missing_key = key
        raise KeyError(key)

    def __getattribute__(self, name: str) -> Any:
        if name == super().__getattribute__("_missing_key"):
            self._missing_key = None
            raise AttributeError(name)
        return super().__getattribute__(name)

    def __getitem__(self, key: str) -> Any:
        return hide_methods(super().__getitem__(key))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default


class Headers(JsonObject):
    """By lower-case name, for lookups in any case. The first value of a name counts."""

    def __getitem__(self, name: str) -> Any:
        return dict.__getitem__(self, name.lower() if isinstance(name, str) else name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and dict.__contains__(self, name.lower())

    @classmethod
    def from_pairs(cls, pairs: Iterable[tuple[str, str]]) -> Headers:
        return cls({name.lower(): value for name, value in reversed(list(pairs))})


def hide_methods(value: object) -> object:
    if type(value) is dict:
        return JsonObject(value)
    return list(map(hide_methods, value)) if type(value) is list else value


def has_invalid_bytes(text: str) -> bool:
    return not text.isascii() and _SURROGATE_PATTERN.search(text) is not None


def escape_invalid_bytes(text: str) -> str:
    """A stand-in that `text` already has is escaped as its bytes, so that unescaping is exact."""
    text = _STAND_IN_PATTERN.sub(lambda match: encode(match[0]).decode("ascii", "surrogateescape"), text)
    return text.translate(_TO_STAND_INS)


def unescape_invalid_bytes(text: str) -> str:
    return text.translate(_FROM_STAND_INS)


def contains_stand_in(value: object) -> bool:
    return _STAND_IN_PATTERN.search(encode_json(value).decode()) is not None


class LargeIntegers:
    """The integers of a document that MiniJinja converts to floats."""

    def __init__(self, document: object) -> None:
        integers, pending = set(), [document]
        while pending:
            value = pending.pop()
            if isinstance(value, dict | list):
                pending += dict.values(value) if isinstance(value, dict) else value
            elif type(value) is int and abs(value) >= MAX_EXACT_INTEGER / 2:
                integers.add(value)
        self._integers = sorted(integers)

    def restore(self, value: object) -> object:
        """Return `value`, or a copy of that list, with each converted integer restored."""
        if type(value) is list:
            return [item if type(item) is list else self.restore(item) for item in value]
        if type(value) is not float or not MAX_EXACT_INTEGER <= abs(value) < math.inf:
            return value
        number, tolerance = int(value), int(math.ulp(value))
        start = bisect_left(self._integers, number - tolerance)
        count = bisect_right(self._integers, number + tolerance) - start
        if count > 1:
            raise RenderError("an integer of over 38 digits cannot be told from another: send it as a string")
        return self._integers[start] if count else value


def may_be_inexact(value: object) -> bool:
    if type(value) is list:
        return float in map(type, value)
    return type(value) is float and abs(value) >= MAX_EXACT_INTEGER


def _convert_for_json(value: object) -> object:
    if isinstance(value, JsonText):
        return value._value
    raise RenderError("a value is not text, a number, a list or an object")


encode_json = msgspec.json.Encoder(enc_hook=_convert_for_json).encode
