"""Runs a private nats-server as a child process, for the lifetime of the daemon."""

import asyncio
import ctypes
import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

import structlog

from shf.config import NatsConfig
from shf.core.encoding import escape_unprintable
from shf.core.network import is_loopback

_PR_SET_PDEATHSIG = 1


class EmbeddedServerError(Exception):
    """The embedded server failed to start, or has exited."""


class UnsupportedConfigError(EmbeddedServerError):
    """The `nats` block requires something that the embedded server does not provide."""


class EmbeddedServer:
    def __init__(self, config: NatsConfig, data_directory: Path | None = None) -> None:
        url = urlsplit(config.urls[0])
        if len(config.urls) > 1 or not is_loopback(url.hostname or ""):
            raise UnsupportedConfigError(
                '--embedded needs one loopback URL in nats.url, such as "nats://localhost:4222"'
            )
        if config.tls or url.scheme != "nats" or config.credentials_file or config.nkey_seed_file:
            raise UnsupportedConfigError(
                "--embedded supports no TLS, WebSocket or nkeys: use a password, a token or no authentication"
            )
        if config.api_prefix != NatsConfig().api_prefix:
            raise UnsupportedConfigError(
                "--embedded has no account to import JetStream from: remove api-prefix"
            )
        state_directory = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        self._data_directory = data_directory or state_directory / "shf" / f"nats-{url.port}"
        self._server_config = {
            "host": "127.0.0.1" if url.hostname == "localhost" else url.hostname,
            "port": url.port,
            "jetstream": {"store_dir": str(self._data_directory)}
            | ({"domain": config.domain} if config.domain else {}),
            **_build_authorization(config),
        }
        self._last_log_line = ""

    async def __aenter__(self) -> Self:
        executable = shutil.which("nats-server") or shutil.which(
            "nats-server", path="/usr/sbin:/usr/local/sbin"
        )
        if executable is None:
            raise EmbeddedServerError(
                "nats-server is not installed: try `apt install nats-server` or `brew install nats-server`"
            )
        self._process = await asyncio.create_subprocess_exec(
            executable,
            "--config",
            self._write_config(),
            stdin=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
            # Ctrl-C must not reach the server, because the daemon needs it until the last ack.
            start_new_session=True,
            preexec_fn=_set_parent_death_signal if sys.platform == "linux" else None,
        )
        try:
            await self._read_log(until="Server is ready")
        except BaseException:
            await self.__aexit__()
            raise
        structlog.get_logger().info(
            "embedded nats-server", port=self._server_config["port"], data=str(self._data_directory)
        )
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        with suppress(ProcessLookupError):
            self._process.send_signal(signal.SIGINT)
        await self._process.communicate()

    async def monitor_process(self) -> None:
        """Read the server's log, and raise EmbeddedServerError when the server exits."""
        await self._read_log(until=None)

    async def _read_log(self, until: str | None) -> None:
        assert self._process.stderr is not None
        async for line in self._process.stderr:
            self._last_log_line = escape_unprintable(line.decode(errors="replace").strip())
            if until is not None and until in self._last_log_line:
                return
        raise EmbeddedServerError(f"the embedded nats-server has exited: {self._last_log_line}")

    def _write_config(self) -> Path:
        path = self._data_directory / "server.conf"
        try:
            self._data_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.write_text(json.dumps(self._server_config, ensure_ascii=False, indent=2), "utf-8")
        except OSError as error:
            raise EmbeddedServerError(f"cannot write {path}: {error.strerror}; set XDG_STATE_HOME") from None
        return path


def _build_authorization(config: NatsConfig) -> dict[str, Any]:
    """Return the server's `authorization` block for the credentials in `config`."""
    url = urlsplit(config.urls[0])
    user = config.user or unquote(url.username or "")
    password = config.password.get_secret_value() if config.password else unquote(url.password or "")
    token = config.token.get_secret_value() if config.token else user
    if password:
        return {"authorization": {"user": user, "password": password}}
    return {"authorization": {"token": token}} if token else {}


def _set_parent_death_signal() -> None:
    """Make the server exit with the daemon. After a SIGKILL it would otherwise keep the port."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGINT)
