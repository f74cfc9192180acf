"""Reads and writes the fixture files."""

import hashlib
import json
from pathlib import Path

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")
MAX_LITERAL_LENGTH = 300


def read_fixture(broker_kind, name):
    return json.loads((FIXTURE_DIRECTORY / broker_kind / f"{name}.json").read_text())


def write_fixture(broker_kind, name, value):
    path = FIXTURE_DIRECTORY / broker_kind / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n")


def decode_bytes(data):
    """Convert `data` to a string that JSON can hold and `encode_text` restores exactly."""
    return data.decode(errors="surrogateescape")


def encode_text(text):
    return text.encode(errors="surrogateescape")


def abbreviate_strings(value):
    """Replace each string longer than MAX_LITERAL_LENGTH in the JSON `value` with its length and hash."""
    match value:
        case dict():
            return {key: abbreviate_strings(item) for key, item in value.items()}
        case list():
            return [abbreviate_strings(item) for item in value]
        case str() if len(value) > MAX_LITERAL_LENGTH:
            return f"<{len(value)} characters, SHA-256 {hashlib.sha256(encode_text(value)).hexdigest()[:16]}>"
    return value
