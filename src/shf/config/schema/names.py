"""Validators for the subjects and names that brokers accept."""

import re

# The NATS server disconnects a client whose protocol line, which includes the subject, exceeds 4 KiB.
_MAX_SUBJECT_BYTES = 1024
_MAX_NAME_BYTES = 255


def validate_nats_subject(subject: str) -> str:
    tokens = subject.split(".")
    if " " in subject or "" in tokens:
        raise ValueError("must be tokens separated by single dots, with no spaces, such as orders.created")
    if any(len(token) > 1 and set(token) & set("*>") for token in tokens) or ">" in tokens[:-1]:
        raise ValueError('a wildcard must be a whole token, and > must be last, such as "orders.*.eu.>"')
    if len(subject.encode()) > _MAX_SUBJECT_BYTES:
        raise ValueError(f"must be at most {_MAX_SUBJECT_BYTES} bytes long")
    return subject


def validate_nats_name(name: str) -> str:
    """Validate the name of a stream or a JetStream domain."""
    if re.search(r"[\s.*>/\\]", name):
        raise ValueError("must contain no whitespace and none of . * > / \\")
    return validate_name_length(name)


def validate_name_length(name: str) -> str:
    if len(name.encode()) > _MAX_NAME_BYTES:
        raise ValueError(f"must be at most {_MAX_NAME_BYTES} bytes long")
    return name
