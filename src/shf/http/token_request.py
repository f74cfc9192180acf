"""Fetches an OAuth2 token with client credentials. The only module that imports httpx for deliveries."""

import asyncio
import json
import math
import re
from typing import Any

import httpx

from shf.config import OAuth2Config, TlsConfig
from shf.core.url import Url
from shf.http.headers import USER_AGENT
from shf.http.tls import create_ssl_context

MAX_RESPONSE_BYTES = 256 * 1024


class TokenError(Exception):
    """A token request failed. The message quotes nothing from the response except an OAuth2 error code."""


async def fetch_token(
    oauth2_config: OAuth2Config, tls_config: TlsConfig | None, proxy: Url | None, timeout: float
) -> tuple[str, float]:
    """Return an access token and its lifetime in seconds. Raises TokenError."""
    try:
        async with asyncio.timeout(timeout):
            context = await asyncio.to_thread(create_ssl_context, tls_config)
            async with httpx.AsyncClient(
                verify=context, proxy=proxy.href if proxy else None, trust_env=False, timeout=None
            ) as client:
                status, response_fields = await _post_token_request(client, oauth2_config)
    except TimeoutError:
        raise TokenError(f"the token server did not respond in {timeout:g}s") from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        raise TokenError(f"cannot reach the token server: {str(error) or type(error).__name__}") from None
    if not httpx.codes.is_success(status):
        error_code = str(response_fields.get("error", ""))
        code_suffix = f" ({error_code})" if re.fullmatch(r"[a-z_]{1,40}", error_code) else ""
        raise TokenError(f"the token server responded with status {status}{code_suffix}")
    token = response_fields.get("access_token")
    if not isinstance(token, str) or not re.fullmatch(r"[ -~]+", token):
        raise TokenError("the token server's response has no valid access_token")
    return token, _parse_lifetime(response_fields.get("expires_in"))


async def _post_token_request(
    client: httpx.AsyncClient, oauth2_config: OAuth2Config
) -> tuple[int, dict[str, Any]]:
    headers = {"accept": "application/json", "accept-encoding": "identity", "user-agent": USER_AGENT}
    form = {
        "grant_type": "client_credentials",
        "scope": " ".join(oauth2_config.scopes),
        "audience": oauth2_config.audience,
        **dict(oauth2_config.parameters),
    }
    if oauth2_config.credentials_in == "header":
        headers["authorization"] = f"Basic {oauth2_config.basic_credentials}"
    else:
        form |= {"client_id": oauth2_config.client_id, "client_secret": oauth2_config.password}
    form_fields = {name: value for name, value in form.items() if value}
    body = b""
    async with client.stream("POST", oauth2_config.token_url, headers=headers, data=form_fields) as response:
        async for chunk in response.aiter_raw():
            body += chunk
            if len(body) > MAX_RESPONSE_BYTES:
                break
    try:
        response_fields = json.loads(body)
    except ValueError, RecursionError:
        response_fields = None
    return response.status_code, response_fields if isinstance(response_fields, dict) else {}


def _parse_lifetime(expires_in: Any) -> float:
    """Return `expires_in`, which some servers send as a string, in seconds.

    If it is missing or invalid, return infinity: the token is then used until the endpoint rejects it.
    """
    try:
        seconds = float(expires_in)
    except TypeError, ValueError, OverflowError:
        return math.inf
    return seconds if seconds > 0 else math.inf
