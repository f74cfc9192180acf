"""Reads a config and its included files into one syntax tree, with limits on size and depth."""

import re
from collections.abc import Iterable, Iterator
from glob import glob
from pathlib import Path

from shf.config.errors import ConfigError
from shf.config.hocon.syntax import (
    MAX_DEPTH,
    MAX_DEPTH_MESSAGE,
    Array,
    Include,
    Member,
    Object,
    Scalar,
    Value,
)
lazy from shf.config.hocon.parser import parse_hocon  # Slow to import, and `--help` does not need it.

MAX_CONFIG_BYTES = 4 * 1024 * 1024
_MAX_SIZE_MESSAGE = "the config and its includes are over 4 MiB: split the subscriptions between processes"
# Small files that each include the next one twice would otherwise take exponential time.
_MAX_INCLUDE_COUNT = 2000


def expand_pattern(directory: Path, pattern: str) -> list[Path]:
    """Return the paths that an include names. Without a match, that is `pattern` itself."""
    names = sorted(glob(pattern, root_dir=directory, recursive=True)) if set(pattern) & set("*?") else []
    return [directory / name for name in names or [pattern]]


def expand_patterns(patterns: Iterable[tuple[Path, str]]) -> list[Path]:
    return [*expand_pattern(*pattern) for pattern in patterns]


class DocumentReader:
    """Reads one config. The trees that it returns contain no `Include`."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.file_patterns: list[tuple[Path, str]] = []
        """The directory and the pattern of each include, whether or not a file matches."""
        self._byte_count = 0
        self._include_count = 0
        self._include_stack: list[Path] = []
        self._tree_cache: dict[tuple[str, str], Object] = {}

    def read_file(self, path: Path, depth: int = 0) -> Object:
        """Read `path`. Raises OSError if it is unreadable: only the caller knows where it was named."""
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        self._include_stack.append(path)
        tree = self.read_bytes(content, str(path), depth)
        self._include_stack.pop()
        return tree

    def read_bytes(self, content: bytes, source_name: str, depth: int = 0) -> Object:
        """Parse `content` and expand its includes. `depth` is the depth of the block that includes it."""
        self._byte_count += len(content)
        if self._byte_count > MAX_CONFIG_BYTES:
            raise ConfigError([f"{source_name}: {_MAX_SIZE_MESSAGE}"])
        try:
            text = content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            raise ConfigError([f"{source_name}, line {line}: not UTF-8 text: save it as UTF-8"]) from None
        if (text, source_name) not in self._tree_cache:
            self._tree_cache[text, source_name] = parse_hocon(text, source_name)
        return self._expand_object(self._tree_cache[text, source_name], depth)

    def _expand_object(self, tree: Object, depth: int) -> Object:
        members: list[Member | Include] = []
        for member in tree.members:
            if isinstance(member, Include):
                members.extend(self._expand_include(member, depth))
            else:
                value = self._expand_value(member.value, depth + len(member.path) - 1)
                members.append(Member(member.path, value, member.is_append))
        return Object(members)

    def _expand_value(self, value: Value, depth: int) -> Value:
        if not value.parts:
            raise value.position.create_error('this key has no value: add one, or write "" for the default')
        if depth > MAX_DEPTH:
            raise value.position.create_error(MAX_DEPTH_MESSAGE)
        parts = []
        for part in value.parts:
            if isinstance(part, Object):
                part = self._expand_object(part, depth + 1)
            elif isinstance(part, Array):
                part = Array([self._expand_value(item, depth + 1) for item in part.items])
            elif isinstance(part, Scalar) and re.search(r"\$\{\??[A-Za-z_][\w.-]*\}", part.text):
                self.warnings.append(
                    f"{part.position}: a variable inside quotes is not substituted: "
                    'to use its value, write it outside them, as in "Bearer "${TOKEN}'
                )
            parts.append(part)
        return Value(parts, value.position)

    def _expand_include(self, include: Include, depth: int) -> Iterator[Member | Include]:
        position = include.position
        if not include.pattern.isprintable():
            raise position.create_error(
                "the file name contains an unprintable character: separate directories with /"
            )
        directory = self._include_stack[-1].parent if self._include_stack else Path()
        self.file_patterns.append((directory, include.pattern))
        for path in expand_pattern(directory, include.pattern):
            try:
                self._check_include_limits(include, path)
                yield from self.read_file(path, depth).members
            except OSError as error:
                message = f"cannot include {path} ({error.strerror})"
                if include.is_required or not isinstance(error, FileNotFoundError):
                    raise position.create_error(f"{message}: write the path of a readable file") from None
                self.warnings.append(f"{position}: {message}, so it is skipped")

    def _check_include_limits(self, include: Include, path: Path) -> None:
        position = include.position
        if any(path.samefile(including_path) for including_path in self._include_stack):
            raise position.create_error(f"circular include of {path}: remove this include")
        if len(self._include_stack) > MAX_DEPTH:
            raise position.create_error(f"includes are {MAX_DEPTH_MESSAGE}")
        self._include_count += 1
        if self._include_count > _MAX_INCLUDE_COUNT:
            raise position.create_error(f"over {_MAX_INCLUDE_COUNT} includes: move shared keys to defaults")
