"""Helpers that reduce stored values to schema lines: strings that are the same on every run."""

import json
import re

from tests.contract.golden.files import abbreviate_strings

# Free text and a random ID: only their type is part of the format.
VARIABLE_FIELDS = frozenset({"reason", "holder"})


def mask_timestamps(line):
    """Mask Redis entry IDs and Unix timestamps. The digit count remains, because it shows the unit."""
    line = re.sub(r"\b\d{13}-\d+(-[0-9a-f]{8})?\b", lambda m: "<ID>-<CRC>" if m[1] else "<ID>", line)
    return re.sub(r"\b\d{13,}\b", lambda match: f"<{len(match[0])} digits>", line)


def describe_value(path, text):
    """Yield schema lines for `text`. A leading JSON object gets a line per field, to allow new fields."""
    first_line, separator, payload = text.partition("\n")
    if not first_line.startswith("{") or first_line == "{}":
        yield f"{path} = {abbreviate_strings(text)!r}"
        return
    for name, value in abbreviate_strings(json.loads(first_line)).items():
        if name in VARIABLE_FIELDS:
            yield f"{path} field {name}: {type(value).__name__}"
        elif isinstance(value, list):
            yield f"{path} field {name}: list"
            yield from (f"{path} field {name} contains {item!r}" for item in value)
        else:
            yield f"{path} field {name} = {value!r}"
    if separator:
        yield f"{path} payload = {abbreviate_strings(payload)!r}"
