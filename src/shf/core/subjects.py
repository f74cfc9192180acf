"""Set operations on NATS subjects with wildcards."""

from collections.abc import Iterable

from shf.core.encoding import encode

WILDCARDS = ("*", ">")
# The server disconnects a client whose protocol line exceeds 4 KiB.
MAX_PUBLISH_SUBJECT_BYTES = 3900


def is_literal(subject: str) -> bool:
    """Return whether `subject` has no wildcard token."""
    return not any(token in WILDCARDS for token in subject.split("."))


def is_publishable(subject: str) -> bool:
    """Return whether `subject` is literal, has no empty token and is safe to write in a protocol line."""
    return (
        is_literal(subject)
        and all(subject.split("."))
        and len(encode(subject)) <= MAX_PUBLISH_SUBJECT_BYTES
        and not any(char in subject for char in " \t\r\n")
    )


def subjects_overlap(first: str, second: str) -> bool:
    """Return whether some literal subject matches both `first` and `second`."""
    first_tokens, second_tokens = first.split("."), second.split(".")
    for first_token, second_token in zip(first_tokens, second_tokens, strict=False):
        if ">" in (first_token, second_token):
            return True
        if first_token != second_token and "*" not in (first_token, second_token):
            return False
    return len(first_tokens) == len(second_tokens)


def covers_subject(pattern: str, subject: str) -> bool:
    """Return whether every literal subject that matches `subject` also matches `pattern`."""
    return subjects_overlap(pattern, subject) and _merge_subjects(pattern, subject) == pattern


def overlaps_any(subject: str, patterns: Iterable[str]) -> bool:
    return any(subjects_overlap(pattern, subject) for pattern in patterns)


def is_covered(subject: str, patterns: Iterable[str]) -> bool:
    return any(covers_subject(pattern, subject) for pattern in patterns)


def intersect_subjects(first: str, second: str) -> str:
    """Return the subject that matches what both of the overlapping `first` and `second` match."""
    first_tokens, second_tokens = first.split("."), second.split(".")
    tokens: list[str] = []
    for index, (first_token, second_token) in enumerate(zip(first_tokens, second_tokens, strict=False)):
        if ">" in (first_token, second_token):
            return ".".join(tokens + (second_tokens if first_token == ">" else first_tokens)[index:])
        tokens.append(second_token if first_token == "*" else first_token)
    return ".".join(tokens)


def widen_subject(subject: str, candidates: Iterable[str]) -> str:
    """Return the narrowest subject that covers `subject` and all `candidates` that the result overlaps."""
    remaining = set(candidates)
    while overlapping := {candidate for candidate in remaining if subjects_overlap(subject, candidate)}:
        remaining -= overlapping
        for candidate in overlapping:
            subject = _merge_subjects(subject, candidate)
    return subject


def _merge_subjects(first: str, second: str) -> str:
    """Return the narrowest subject that covers the overlapping subjects `first` and `second`."""
    tokens: list[str] = []
    for first_token, second_token in zip(first.split("."), second.split("."), strict=False):
        if ">" in (first_token, second_token):
            return ".".join([*tokens, ">"])
        tokens.append(first_token if first_token == second_token else "*")
    return ".".join(tokens)
