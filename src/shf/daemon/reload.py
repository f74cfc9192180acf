"""Reads the config or its secret files again, and applies every change that needs no restart."""

import asyncio
import gc
import os
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import structlog

from shf.brokers import check_client_libraries
from shf.config import (
    AdminConfig,
    ConfigError,
    ConfigModel,
    DocumentReader,
    ForwarderConfig,
    build_config,
    expand_patterns,
    list_variable_files,
    load_config,
)
from shf.core.concurrency import gather_or_cancel
from shf.core.network import is_loopback
from shf.daemon.file_watcher import FileWatcher
from shf.daemon.manager import SubscriptionManager
from shf.http.descriptors import limit_concurrency

MAX_LOGGED_NAMES = 20

log = structlog.get_logger()


class Reloader:
    def __init__(
        self, manager: SubscriptionManager, config_path: Path | None, stopping: asyncio.Event
    ) -> None:
        self._manager = manager
        self._config_path = config_path
        self._stopping = stopping
        self._reload_requested = asyncio.Event()
        self._should_read_config = False
        self._is_config_invalid = False
        self._last_reader = DocumentReader()
        self._secret_watcher = FileWatcher(
            lambda: manager.config.list_secret_files(), self._reload_requested.set
        )
        self._config_watcher = FileWatcher(self._list_config_files, self.request_reload)
        self.has_reloaded = False
        """Whether any reload has succeeded."""

    def request_reload(self) -> None:
        """Schedule a reload. All requests that arrive during a reload are coalesced into one more."""
        self._should_read_config = True
        self._reload_requested.set()

    async def run(self, *, watch_config: bool) -> None:
        watchers = [self._secret_watcher, self._config_watcher] if watch_config else [self._secret_watcher]
        await gather_or_cancel([self._run_reload_loop(), *(watcher.run() for watcher in watchers)])

    def _list_config_files(self) -> list[Path]:
        source = self._manager.config.source
        paths = source.list_config_files() if source else []
        if self._is_config_invalid:  # The error may be in a file that the running config does not use.
            paths += expand_patterns(self._last_reader.file_patterns)
            paths += list_variable_files()
        return paths

    async def _run_reload_loop(self) -> None:
        while True:
            await self._reload_requested.wait()
            self._reload_requested.clear()
            should_read_config, self._should_read_config = self._should_read_config, False
            try:
                with (
                    self._secret_watcher.reading_files(),
                    self._config_watcher.reading_files() if should_read_config else nullcontext(),
                ):
                    self._is_config_invalid |= should_read_config  # Until it has been applied.
                    await self._reload_config(should_read_config)
            except Exception as error:  # A failed reload must not stop the deliveries.
                self._manager.has_reload_failed = True
                for message in _get_error_messages(error):
                    log.error("reload failed", cause=message, effect="the previous config stays in use")

    async def _reload_config(self, should_read_config: bool) -> None:
        source = self._manager.config.source
        if should_read_config:
            self._last_reader = DocumentReader()
        load = partial(load_config, self._config_path, self._last_reader)
        if source is not None and not should_read_config:
            # The config file may have an edit that is not meant to apply yet.
            load = partial(build_config, source)
        elif self._config_path is None and os.environ.get("CONFIG", "").strip():
            log.warning("$CONFIG cannot change in a running process: only the files it names are read again")
        # Workers that earlier reloads retired are reference cycles, and the collector's threshold is high.
        gc.collect()
        # In a thread, because 1,000 subscriptions take seconds to parse.
        new_config = limit_concurrency(await asyncio.to_thread(load))
        check_client_libraries(new_config)
        if self._stopping.is_set():
            return
        old_config = self._manager.config
        restart_keys = self._find_keys_requiring_restart(new_config)
        overrides = {key: getattr(old_config, key) for key in restart_keys if key != "admin.listen"}
        overrides["admin"] = _merge_admin_config(old_config.admin, new_config.admin)
        diff = self._manager.apply_config(new_config.model_copy(update=overrides))
        self.has_reloaded = True
        self._is_config_invalid &= not should_read_config
        self._manager.has_reload_failed = self._is_config_invalid
        for warning in new_config.warnings:
            log.warning(warning)
        if restart_keys:
            log.warning(
                "restart needed", settings=", ".join(restart_keys), effect="their previous values stay in use"
            )
        log.info("reloaded", **{change: _format_names(names) for change, names in asdict(diff).items()})

    def _find_keys_requiring_restart(self, new_config: ForwarderConfig) -> list[str]:
        old_config = self._manager.config
        keys = [
            key
            for key in ("log", *self._manager.brokers)
            if _omit_credentials(getattr(old_config, key)) != _omit_credentials(getattr(new_config, key))
        ]
        old_admin, new_admin = old_config.admin, new_config.admin
        if (old_admin and old_admin.listen) != (new_admin and new_admin.listen):
            keys.append("admin.listen" if old_admin and new_admin else "admin")
        return keys


def _omit_credentials(config: ConfigModel | None) -> dict[str, Any] | None:
    """The dump masks every secret. A broker's next connection uses new credentials, without a restart."""
    if config is None:
        return None
    return config.model_dump(mode="json", exclude={"user": True, "sentinel": {"user"}})


def _merge_admin_config(old_config: AdminConfig | None, new_config: AdminConfig | None) -> AdminConfig | None:
    """Return the old `listen` address with the new `token`, which the server reads for every request."""
    if old_config is None or new_config is None:
        return old_config
    is_leaving_loopback = is_loopback(old_config.listen.host) and not is_loopback(new_config.listen.host)
    if new_config.token is None and is_leaving_loopback:
        # Omitting the token disables the API at the new address, but would open it on loopback.
        return old_config
    return new_config.model_copy(update={"listen": old_config.listen})


def _get_error_messages(error: Exception) -> list[str]:
    if isinstance(error, ConfigError):
        return error.errors
    # The message of any other exception may contain a secret.
    return [str(error) if isinstance(error, OSError) else type(error).__name__]


def _format_names(names: list[str]) -> str | None:
    suffix = f" and {len(names) - MAX_LOGGED_NAMES:,} more" if len(names) > MAX_LOGGED_NAMES else ""
    return ", ".join(names[:MAX_LOGGED_NAMES]) + suffix or None
