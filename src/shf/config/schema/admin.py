"""The `admin` block."""

import re
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field, PlainValidator, SecretStr

from shf.config.schema.base import ConfigModel
from shf.config.schema.values import Secret, serialize_as

_ADDRESS_PATTERN = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9.-]*)):([0-9]{1,5})")
_MIN_TOKEN_LENGTH = 16


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        """The base URL for a client on the same host."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://{Address(host, self.port)}"


def parse_address(value: object) -> Address:
    """Parse `host:port`, `[ipv6]:port` or `:port`, which means every IPv4 interface. Raises ValueError."""
    match = _ADDRESS_PATTERN.fullmatch(str(value).strip().lower())
    if match is None or not 0 < int(match[3]) < 2**16:
        raise ValueError('must be a host and a port, in double quotes, such as "127.0.0.1:8686"')
    return Address(match[1] or match[2] or "0.0.0.0", int(match[3]))


def _validate_token(token: SecretStr) -> SecretStr:
    if not re.fullmatch(f"[!-~]{{{_MIN_TOKEN_LENGTH},}}", token.get_secret_value()):
        raise ValueError(
            f"must be {_MIN_TOKEN_LENGTH} or more ASCII characters without spaces: try `openssl rand -hex 16`"
        )
    return token


class AdminConfig(ConfigModel):
    listen: Annotated[Address, PlainValidator(parse_address), serialize_as(str)] = Field(
        Address("127.0.0.1", 8686),
        description="The listen address of the admin server. The default accepts only local connections.",
    )
    token: Annotated[Secret, AfterValidator(_validate_token)] | None = Field(
        None,
        description="The token that the API and the web page require. Without it, a non-loopback address "
        "serves only health checks and metrics.",
    )
