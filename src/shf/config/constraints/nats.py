"""The rules between the keys of the `nats` block."""

from collections.abc import Iterator

from shf.config.constraints.base import ConstraintViolation, check_tls_scheme
from shf.config.schema.nats import DEFAULT_API_PREFIX, NatsConfig


def check_nats(config: NatsConfig) -> Iterator[ConstraintViolation]:
    if config.password and not config.user:
        yield ConstraintViolation(("password", "user"), "needs a user: add user, or write it as token")
    if config.user and not config.password:
        yield ConstraintViolation(("user", "password"), "needs a password: add password")
    credentials = {
        "user": config.user,
        "token": config.token,
        "credentials-file": config.credentials_file,
        "nkey-seed-file": config.nkey_seed_file,
        "url": any("@" in url for url in config.urls),
    }
    keys = tuple(key for key, value in credentials.items() if value)
    if len(keys) > 1:
        key_list = " and ".join("the credentials in url" if key == "url" else key for key in keys[1:])
        yield ConstraintViolation(keys, f"conflicts with {key_list}: keep one authentication method")
    if config.domain and config.api_prefix != DEFAULT_API_PREFIX:
        yield ConstraintViolation(
            ("api-prefix", "domain"), "conflicts with domain, which sets the prefix $JS.DOMAIN.API: keep one"
        )
    if plaintext_url := next((url for url in config.urls if url.startswith("ws://")), None):
        yield from check_tls_scheme(config.tls, plaintext_url, "wss://")
