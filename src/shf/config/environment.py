"""Environment variables, and the files that stand in for them."""

import os
from pathlib import Path

from shf.config.errors import ConfigError

MAX_FILE_BYTES = 2**20


def list_variable_files() -> list[Path]:
    return [Path(value) for name, value in os.environ.items() if name.endswith("_FILE") and value]


class Environment:
    """A variable NAME that is unset or empty is the content of the file in $NAME_FILE."""

    def __init__(self) -> None:
        self.contents: dict[Path, str] = {}
        """The files that have been read."""

    def get_variable(self, name: str) -> str | None:
        """Raises ConfigError."""
        value, file_name = os.environ.get(name), os.environ.get(f"{name}_FILE")
        if value or not file_name:
            return value
        path = Path(file_name)
        if path not in self.contents:
            self.contents[path] = _read_text(path, f"${name}_FILE names {path}, which")
        # An empty file may be in the middle of a rotation, which must not replace a secret with nothing.
        return self.contents[path] or None


def _read_text(path: Path, label: str) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ConfigError([f"{label} is over 1 MiB: name the file that has only the value"])
        return content.decode("utf-8-sig").removesuffix("\n").removesuffix("\r")
    except OSError as error:
        raise ConfigError([f"{label} cannot be read ({error.strerror}): name a readable file"]) from None
    except UnicodeDecodeError:
        raise ConfigError([f"{label} is not UTF-8 text: save it as UTF-8"]) from None
