"""The `oauth2` block, for the client credentials grant."""

from base64 import b64encode
from collections.abc import Iterator
from typing import Annotated, Literal
from urllib.parse import quote_plus

from pydantic import Field, PlainValidator

from shf.config.schema.base import ConfigModel
from shf.config.schema.urls import HttpUrl, get_url_secrets
from shf.config.schema.values import CASE_INSENSITIVE, Secret, Text, parse_text_with, serialize_as, split_list
from shf.core.redaction import REDACTED

_RESERVED_PARAMETERS = frozenset({"grant_type", "client_id", "client_secret"})


def _parse_parameters(value: object) -> tuple[tuple[str, str], ...]:
    if not isinstance(value, dict) or not all(isinstance(item, str | None) for item in value.values()):
        raise ValueError('must be a block of names and values, such as { resource = "urn:example" }')
    if reserved_names := value.keys() & _RESERVED_PARAMETERS:
        raise ValueError(f"cannot set {min(reserved_names)}, which shf sends itself: remove it")
    return tuple((name, item) for name, item in value.items() if item)


Parameters = Annotated[
    tuple[tuple[str, str], ...],
    PlainValidator(_parse_parameters),
    serialize_as(lambda parameters: {name: REDACTED for name, _ in parameters}),
]


class OAuth2Config(ConfigModel):
    # The first three keys are required, but may come from `defaults`, so a constraint checks for them.
    token_url: HttpUrl = Field("", repr=False, description="Required: the URL of the token endpoint.")
    client_id: Text = Field("", description="Required: the client ID.")
    client_secret: Secret | None = Field(None, description="Required: the client secret.")
    scopes: Annotated[tuple[Text, ...], parse_text_with(split_list)] = Field(
        (), description="The scopes to request."
    )
    audience: Text | None = Field(
        None, description="The API that tokens are issued for, if the authorization server requires it."
    )
    parameters: Parameters = Field(
        (), repr=False, description="More form fields for the token request, as a block of names and values."
    )
    credentials_in: Annotated[Literal["header", "body"], CASE_INSENSITIVE] = Field(
        "header",
        description="How the client ID and secret are sent: `header` (Basic auth) or `body` (form fields). "
        "OAuth2 requires every server to accept `header`.",
    )

    @property
    def password(self) -> str:
        """The value of `client-secret`, or an empty string."""
        return self.client_secret.get_secret_value() if self.client_secret else ""

    @property
    def basic_credentials(self) -> str:
        """The credentials for Basic auth. Unlike plain Basic auth, OAuth2 form-encodes both parts first."""
        return b64encode(f"{quote_plus(self.client_id)}:{quote_plus(self.password)}".encode()).decode()

    def list_missing_keys(self) -> list[str]:
        values = {"token-url": self.token_url, "client-id": self.client_id, "client-secret": self.password}
        return [key for key, value in values.items() if not value]

    def _get_embedded_secrets(self) -> Iterator[str]:
        yield from get_url_secrets(self.token_url)
        yield self.basic_credentials
        yield from (value for _, value in self.parameters)
