"""Selects a server, connects and authenticates."""

import random
import ssl
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any
from urllib.parse import unquote, urlsplit

from nats.aio.client import RawCredentials
from nats.errors import NoServersError, SecureConnWantedError
lazy from nacl.exceptions import CryptoError  # It loads libsodium, which only nkey authentication needs.
lazy from nkeys import NkeysError

from shf.brokers import format_missing_extra_error
from shf.brokers.errors import BrokerConnectionError, BrokerError, NonRetryableBrokerError
from shf.brokers.nats.connection import Connection
from shf.brokers.reconnect import LazyConnection, format_connect_error
from shf.config import NatsConfig

CONNECT_TIMEOUT = 3
PING_INTERVAL = 5

# Authentication methods, as error messages name them.
_NKEY = "the nkey"
_CREDENTIALS_FILE = "the credentials file"
_PASSWORD = "the user and password"
_TOKEN = "the token"
_ANONYMOUS = "a client without credentials"


@dataclass(frozen=True)
class _Server:
    address: str
    configured_url: str
    """Supplies credentials and the TLS host name. A discovered server uses that of its announcer."""


class ConnectionManager:
    """Replaces a closed connection with a new one.

    nats-py's own reconnection is disabled: it stops after most server errors, and sends buffered requests
    long after their callers have received a timeout.
    """

    def __init__(self, config: NatsConfig) -> None:
        self.config = config
        """A reload can replace it with one that has other credentials."""
        self._discovered_addresses: list[str] = []
        self._needs_cleanup = False
        self._announcer_index = 0
        """Of the configured URL through which the discovered servers were found."""
        self._connection = LazyConnection(self._connect, lambda connection: connection.close_error is None)

    async def get_connection(self) -> Connection:
        return await self._connection.get()

    async def aclose(self) -> None:
        if self._connection.current is not None:
            await self._connection.current.aclose()

    async def _connect(self) -> Connection:
        if (previous := self._connection.current) is not None and self._needs_cleanup:
            self._discovered_addresses = [url.netloc for url in previous.client.discovered_servers]
            self._needs_cleanup = False
            await previous.aclose()
        urls = self.config.urls
        servers = [
            _Server(urlsplit(url).netloc.rpartition("@")[2], url) for url in random.sample(urls, len(urls))
        ]
        configured_addresses = {server.address for server in servers}
        servers += [
            _Server(address, urls[self._announcer_index])
            for address in self._discovered_addresses
            if address not in configured_addresses
        ]
        errors: list[BrokerError] = []
        for server in servers:
            try:
                connection = await self._connect_to(server)
            except BrokerError as error:
                errors.append(error)
            else:
                self._announcer_index, self._needs_cleanup = urls.index(server.configured_url), True
                return connection
        is_non_retryable = any(isinstance(error, NonRetryableBrokerError) for error in errors)
        error_type = NonRetryableBrokerError if is_non_retryable else BrokerConnectionError
        raise error_type("; ".join(map(str, errors)))

    async def _connect_to(self, server: _Server) -> Connection:
        url = urlsplit(server.configured_url)
        auth_method, auth_options = self._load_credentials(server)
        if url.scheme in ("ws", "wss") and find_spec("websockets") is None:
            raise NonRetryableBrokerError(format_missing_extra_error("websocket"))
        tls = self.config.tls
        connection = Connection(self.config.inbox_prefix)
        try:
            await connection.client.connect(
                f"{url.scheme}://{server.address}{url.path}",
                name=self.config.client_id or "shf",
                tls=tls.create_ssl_context() if tls else None,
                tls_handshake_first=self.config.is_tls_first,
                tls_hostname=url.hostname,
                connect_timeout=CONNECT_TIMEOUT,
                ping_interval=PING_INTERVAL,
                allow_reconnect=False,
                max_reconnect_attempts=1,  # 0 means unlimited.
                reconnect_time_wait=0,
                error_cb=connection.on_client_error,
                closed_cb=connection.on_client_closed,
                **auth_options,
            )
            await connection.subscribe_to_responses()
        except BaseException as error:
            await connection.aclose()
            if isinstance(error, NonRetryableBrokerError) or not isinstance(error, Exception):
                raise
            cause = (connection.last_client_error or error) if isinstance(error, NoServersError) else error
            hint = self._get_hint(error, has_info=bool(connection.client.server_info))
            raise _translate_error(cause, server.address, auth_method, hint) from None
        return connection

    def _get_hint(self, error: Exception, *, has_info: bool) -> str:
        """Return the likely cause if the server ended the handshake without an explanation."""
        if isinstance(error, NoServersError):  # The socket did not open.
            return ""
        if has_info:
            # The reset that responds to CONNECT discards the server's -ERR.
            is_reset = isinstance(error, ConnectionError | BrokerConnectionError)
            return "; a server at its max_connections closes a new connection" if is_reset else ""
        if self.config.is_tls_first:
            return "; if the server sends INFO before the TLS handshake, remove nats.tls.handshake-first"
        return "; it sent no INFO: if it expects the TLS handshake first, set nats.tls.handshake-first = true"

    def _load_credentials(self, server: _Server) -> tuple[str, dict[str, Any]]:
        """Return the authentication method and its client options. Files are reread, to allow rotation."""
        config, url = self.config, urlsplit(server.configured_url)
        if path := config.credentials_file or config.nkey_seed_file:
            try:
                text = path.read_text("utf-8-sig").strip() + "\n"
            except (OSError, UnicodeError) as error:
                raise NonRetryableBrokerError(
                    f"cannot read the NATS credentials: {format_connect_error(error)}"
                ) from None
            if not config.credentials_file:
                return _NKEY, {"nkeys_seed_str": text}
            # nats-py loops forever on a file without these lines.
            if "BEGIN NATS USER JWT" not in text or "BEGIN USER NKEY SEED" not in text:
                raise NonRetryableBrokerError(
                    f"{path} is not a credentials file: it needs a user JWT and an nkey seed"
                )
            return _CREDENTIALS_FILE, {"user_credentials": RawCredentials(text)}
        if config.password is not None:
            return _PASSWORD, {"user": config.user, "password": config.password.get_secret_value()}
        if config.token is not None:
            return _TOKEN, {"token": config.token.get_secret_value()}
        if url.username and url.password is not None:
            return _PASSWORD, {"user": unquote(url.username), "password": unquote(url.password)}
        if url.username:
            return _TOKEN, {"token": unquote(url.username)}
        return _ANONYMOUS, {}


def _translate_error(error: Exception, address: str, auth_method: str, hint: str) -> BrokerError:
    text = format_connect_error(error).removeprefix("nats: ")
    if auth_method in (_NKEY, _CREDENTIALS_FILE) and isinstance(error, NkeysError | CryptoError):
        return NonRetryableBrokerError(
            f"cannot authenticate to NATS with {auth_method}: its seed is not a valid nkey seed"
        )
    if any(phrase in text.lower() for phrase in ("authorization violation", "expired", "revoked")):
        return NonRetryableBrokerError(f"NATS at {address} refused {auth_method}: {text}")
    if isinstance(error, SecureConnWantedError):
        return NonRetryableBrokerError(f"NATS at {address} does not offer TLS")
    if isinstance(error, ssl.SSLCertVerificationError) or "CERTIFICATE" in text:
        return NonRetryableBrokerError(f"NATS at {address}: {text}; check nats.tls")
    return BrokerConnectionError(f"NATS at {address}: {text}{hint}")
