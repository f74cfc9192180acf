"""Detects changes of files by polling, which also sees a swapped symlink and works on any file system."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

POLL_INTERVAL = 1.0

type _Version = tuple[int, int, int] | None


class FileWatcher:
    """Calls `on_change` once changed files have stayed the same for one poll: a write takes several steps."""

    def __init__(self, list_paths: Callable[[], Iterable[Path]], on_change: Callable[[], None]) -> None:
        self._list_paths = list_paths
        self._on_change = on_change
        self._known_versions = self._get_versions()

    @contextmanager
    def reading_files(self) -> Iterator[None]:
        """The block reads the files, and may change their list. Only a change during or after it counts."""
        versions = self._known_versions = self._get_versions()
        try:
            yield
        finally:
            self._known_versions = {
                path: versions.get(path, version) for path, version in self._get_versions().items()
            }

    async def run(self) -> None:
        previous = self._known_versions
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            current = self._get_versions()
            if current == previous != self._known_versions:
                self._known_versions = current
                self._on_change()
            previous = current

    def _get_versions(self) -> dict[Path, _Version]:
        return {path: _get_version(path) for path in self._list_paths()}


def _get_version(path: Path) -> _Version:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size
