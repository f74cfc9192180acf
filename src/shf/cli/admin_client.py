"""The client for the admin server of a running daemon."""

import os
import re
from pathlib import Path
from typing import Any, Literal

import click
import httpx

from shf.cli.bootstrap import find_subscription, load_command_config
from shf.cli.errors import BadInputError
from shf.cli.options import create_parser_callback
from shf.config import Address, ForwarderConfig, parse_address
from shf.core.encoding import escape_unprintable

REQUEST_TIMEOUT = 5.0
TOKEN_VARIABLE = "SHF_ADMIN_TOKEN"

admin_option = click.option(
    "--admin",
    "admin_address",
    metavar="HOST:PORT",
    callback=create_parser_callback(parse_address),
    help="The address of the daemon's admin server. Default: admin.listen in the config. With this option, "
    f"no config is required, and ${TOKEN_VARIABLE} can provide the token.",
)


class AdminRequestError(click.ClickException):
    """The admin server did not respond, or responded with an error."""


class AdminClient:
    def __init__(self, address: Address, token: str | None) -> None:
        self._url = address.url
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def send_request(self, method: str, path: str, **query: str) -> Any:
        """Return the JSON body of a successful response. Raises AdminRequestError."""
        try:
            response = httpx.request(
                method,
                self._url + path,
                params=query,
                headers=self._headers,
                timeout=REQUEST_TIMEOUT,
                trust_env=False,  # A proxy from the environment must not receive the token.
            )
            body = response.json()
            if response.is_success:
                return body
            hint = f" (set ${TOKEN_VARIABLE})" if response.status_code == httpx.codes.UNAUTHORIZED else ""
            message = f"the daemon at {self._url} responded: {body['error']}{hint}"
        except httpx.HTTPError as error:
            message = f"no daemon responds at {self._url} ({error})"
        except ValueError, LookupError, TypeError:
            message = f"the server at {self._url} is not shf"
        raise AdminRequestError(escape_unprintable(message))


def load_optional_config(config_path: Path | None, admin_address: Address | None) -> ForwarderConfig | None:
    """Load the config. If that fails, return None if `admin_address` is set, and else raise BadInputError.

    `--admin` must work while the config is invalid, or if only root can read the variables that it uses.
    """
    try:
        return load_command_config(config_path)
    except BadInputError as error:
        if admin_address is None:
            hint = "Use --admin HOST:PORT to reach a daemon without a config."
            raise BadInputError(f"{error.message}\n{hint}") from None
        return None


def create_admin_client(config: ForwarderConfig | None, admin_address: Address | None) -> AdminClient | None:
    """Return a client for `admin_address`, or else for `admin.listen`; None if neither is set."""
    if admin_address is None and config is not None and config.admin is not None:
        admin_address = config.admin.listen
    return None if admin_address is None else AdminClient(admin_address, _get_token(config))


def post_admin_action(
    action: Literal["pause", "resume"],
    subscription_name: str,
    config_path: Path | None,
    admin_address: Address | None,
) -> Any:
    """Apply `action` to a subscription in the running daemon, and return the JSON response."""
    config = load_optional_config(config_path, admin_address)
    if config is not None and admin_address is None:
        find_subscription(config, subscription_name)
    if (admin_client := create_admin_client(config, admin_address)) is None:
        raise BadInputError(
            f"{action} requires the daemon's admin server: add admin {{ }} to the config and restart the "
            f"daemon, or set paused = {str(action == 'pause').lower()} and send it SIGHUP"
        )
    return admin_client.send_request("POST", f"/api/{action}", subscription=subscription_name)


def _get_token(config: ForwarderConfig | None) -> str | None:
    if environment_token := os.environ.get(TOKEN_VARIABLE, "").strip():
        if not re.fullmatch("[!-~]+", environment_token):
            raise BadInputError(f"${TOKEN_VARIABLE} must be ASCII characters without spaces")
        return environment_token
    token = config.admin.token if config and config.admin else None
    return token.get_secret_value() if token else None
