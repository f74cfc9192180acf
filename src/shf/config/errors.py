"""The exception that loading a config raises."""

from collections.abc import Iterable

from shf.core.encoding import escape_unprintable


class ConfigError(Exception):
    """An invalid config. `errors` has one printable line for each distinct error, without secrets."""

    def __init__(self, errors: Iterable[str]) -> None:
        self.errors = [escape_unprintable(error) for error in dict.fromkeys(errors)]
        super().__init__(self.errors)

    def __str__(self) -> str:
        return "\n".join(self.errors)
