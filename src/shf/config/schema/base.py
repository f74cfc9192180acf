"""The base class of all config models."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ConfigDict, SecretStr


class ConfigModel(BaseModel):
    """One `{ }` block of the config. Each field is a key, and its description appears in the docs."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
        hide_input_in_errors=True,
        defer_build=True,
    )

    def dump_effective(self) -> dict[str, Any]:
        """Return the effective values in config syntax, as JSON-compatible data with secrets redacted."""
        return self.model_dump(mode="json", by_alias=True)

    def get_secrets(self) -> frozenset[str]:
        """Return every secret string of this block and of its nested blocks."""
        secrets = set(self._get_embedded_secrets())
        for _, value in self:
            for item in value if isinstance(value, tuple) else (value,):
                if isinstance(item, SecretStr):
                    secrets.add(item.get_secret_value())
                elif isinstance(item, ConfigModel):
                    secrets |= item.get_secrets()
        return frozenset(secrets - {""})

    def _get_embedded_secrets(self) -> Iterator[str]:
        """Yield the secrets that are not `SecretStr` fields, such as the password in a URL."""
        return iter(())
