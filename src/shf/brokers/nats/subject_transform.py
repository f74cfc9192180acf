"""Applies a stream's subject transforms to subjects that may have wildcards."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from shf.brokers.nats.codec import Json
from shf.core.subjects import covers_subject, intersect_subjects, subjects_overlap

_WILDCARD_REFERENCE_PATTERN = re.compile(r"\$(\d+)|\{\{\s*wildcard\s*\(\s*(\d+)\s*\)\s*}}", re.IGNORECASE)
# These functions turn one token into any number of tokens.
_SPLIT_FUNCTION_PATTERN = re.compile(r"\{\{\s*(split|slice)", re.IGNORECASE)


class SubjectTransform(NamedTuple):
    source: str
    destination: str
    """Empty if the transform only filters."""

    @classmethod
    def from_config(cls, config: Json) -> SubjectTransform:
        return cls(config.get("src") or ">", config.get("dest", ""))

    def apply(self, subjects: Iterable[str]) -> list[str]:
        """Return what the matching parts of `subjects` become. Other parts are dropped."""
        matches = [
            intersect_subjects(self.source, subject)
            for subject in subjects
            if subjects_overlap(self.source, subject)
        ]
        return [self._map_subject(subject) for subject in matches] if self.destination else matches

    def apply_or_keep(self, subjects: list[str]) -> list[str]:
        """Like `apply`, but keep each subject that has a part that does not match."""
        return self.apply(subjects) + [
            subject for subject in subjects if not covers_subject(self.source, subject)
        ]

    def _map_subject(self, subject: str) -> str:
        """A token that a function such as `partition` computes becomes a wildcard."""
        source_tokens, tokens = self.source.split("."), subject.split(".")
        captures = [tokens[index] for index, token in enumerate(source_tokens) if token == "*"]
        result = []
        for token in self.destination.split("."):
            if token == ">":
                result += tokens[len(source_tokens) - 1 :]
            elif reference := _WILDCARD_REFERENCE_PATTERN.fullmatch(token):
                result.append(captures[int(reference[1] or reference[2]) - 1])
            elif _SPLIT_FUNCTION_PATTERN.match(token):
                return ".".join([*result, ">"])
            else:
                result.append("*" if token.startswith("{{") else token)
        return ".".join(result)
