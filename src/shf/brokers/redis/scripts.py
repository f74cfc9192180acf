"""Runs the scripts in lua/. Each is atomic, and documents its arguments and its result at the top."""

import hashlib
from contextlib import suppress
from importlib.resources import files
from typing import Any

from shf.brokers.redis.connection import Argument, CommandExecutor
from shf.brokers.redis.connection_manager import ConnectionManager
from shf.brokers.redis.errors import UnknownScriptError
from shf.brokers.redis.keys import SubscriptionKeys


class ScriptRunner:
    """Runs scripts on one connection, with the keys of one subscription."""

    def __init__(self, connection: CommandExecutor, keys: SubscriptionKeys, consumer_name: str = "") -> None:
        self.connection = connection
        self.keys = keys
        self._common_arguments: list[Argument] = [
            len(keys.script_keys),
            *keys.script_keys,
            keys.group_name,
            consumer_name,
        ]

    async def run(self, name: str, *arguments: Argument) -> Any:
        """Run lua/`name`.lua. Concurrent callers resume in the order in which Redis ran their scripts."""
        source, digest = _SCRIPTS[name]
        connection = self.connection
        if digest in connection.server.sent_script_digests:
            with suppress(UnknownScriptError):
                return await connection.call("EVALSHA", digest, *self._common_arguments, *arguments)
        # The first call uses EVAL. Otherwise every pipelined EVALSHA would fail and then send the source.
        connection.server.sent_script_digests.add(digest)
        return await connection.call("EVAL", source, *self._common_arguments, *arguments)


async def create_script_runner(
    connections: ConnectionManager, keys: SubscriptionKeys, consumer_name: str = ""
) -> ScriptRunner:
    return ScriptRunner(await connections.get_shared_connection(keys.source_stream), keys, consumer_name)


def _load_scripts() -> dict[str, tuple[bytes, str]]:
    """Return the source and SHA-1 digest of each script, by name."""
    directory = files(__package__) / "lua"
    common_source = (directory / "common.lua").read_bytes()
    scripts = {}
    for path in directory.iterdir():
        if path.name.endswith(".lua") and path.name != "common.lua":
            shebang, _, body = path.read_bytes().partition(b"\n")
            source = b"\n".join([shebang, common_source, body])
            digest = hashlib.sha1(source, usedforsecurity=False).hexdigest()
            scripts[path.name.removesuffix(".lua")] = source, digest
    return scripts


# Loaded on import: at a script's first use, the process may have no file descriptor left.
_SCRIPTS = _load_scripts()
