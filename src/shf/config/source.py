"""What a config was built from, so that it can be watched and built again."""

from dataclasses import dataclass, field
from pathlib import Path

from shf.config.hocon.document import expand_patterns
from shf.config.hocon.syntax import Object


@dataclass(frozen=True, repr=False)
class ConfigSource:
    """It takes no part in comparisons: configs with the same values are equal."""

    document: Object = field(compare=False)
    warnings: tuple[str, ...] = field(compare=False)
    path: Path | None = field(compare=False)
    include_patterns: tuple[tuple[Path, str], ...] = field(compare=False)
    secret_files: dict[Path, str] = field(default_factory=dict, compare=False)

    def list_config_files(self) -> list[Path]:
        included_paths = expand_patterns(self.include_patterns)
        return [self.path, *included_paths] if self.path else included_paths
