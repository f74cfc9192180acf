"""Locates the config, parses it and validates it into a `ForwarderConfig`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args
lazy from difflib import get_close_matches

from shf.config.compat import STAN_BLOCK_KEY, translate_stan_block, translate_subscription
from shf.config.constraints.blocks import find_violations
from shf.config.defaults import build_subscriptions
from shf.config.environment import Environment
from shf.config.errors import ConfigError
from shf.config.hocon.document import DocumentReader
from shf.config.hocon.substitution import Resolver
from shf.config.hocon.syntax import Object
from shf.config.schema.forwarder import ForwarderConfig
from shf.config.schema.subscription import BrokerName, SubscriptionConfig
from shf.config.source import ConfigSource
from shf.config.validation import ValidationContext, get_fields
from shf.core.encoding import escape_unprintable

_DEFAULT_PATH = Path("config.conf")
_EXAMPLE = 'subscriptions = [{ subject = orders.created, endpoint = "http://localhost:8080/hook" }]'


def load_config(path: Path | None, reader: DocumentReader | None = None) -> ForwarderConfig:
    """Load the config from `path`, else from the text of $CONFIG, else from ./config.conf.

    Raises ConfigError, after which `reader` has the includes that were reached.
    """
    text = os.environ.get("CONFIG", "")
    if path is None and text.strip():
        if "{" not in text and "=" not in text and os.path.isfile(text):
            raise ConfigError(["$CONFIG must contain the text of a config: pass a path with -conf FILE"])
        return parse_config(text, "$CONFIG")
    reader = reader or DocumentReader()
    try:
        document = reader.read_file(path or _DEFAULT_PATH)
    except OSError as error:
        hint = "name a config file with -conf FILE, or put its text in $CONFIG"
        raise ConfigError([f"cannot read {path or _DEFAULT_PATH} ({error.strerror}): {hint}"]) from None
    return build_config(_create_source(document, reader, path or _DEFAULT_PATH))


def parse_config(text: str, source_name: str = "config") -> ForwarderConfig:
    """Parse the HOCON `text`, which error messages call `source_name`. Raises ConfigError."""
    reader = DocumentReader()
    document = reader.read_bytes(text.encode(errors="surrogatepass"), source_name)
    return build_config(_create_source(document, reader, None))


def _create_source(document: Object, reader: DocumentReader, path: Path | None) -> ConfigSource:
    return ConfigSource(document, tuple(reader.warnings), path, tuple(reader.file_patterns))


def build_config(source: ConfigSource) -> ForwarderConfig:
    """Build a config from its parsed text, with the current secret files. Raises ConfigError."""
    environment, warnings = Environment(), list(source.warnings)
    resolver = Resolver(source.document, environment.get_variable)
    context = ValidationContext("", warnings=warnings)
    data = _extract_forwarder_block(resolver.resolve(), resolver.referenced_root_keys, context)
    subscription_items, defaults_block = data.pop("subscriptions", None), data.pop("defaults", None)

    translate_stan_block(data, context)
    context.validate(ForwarderConfig, data)
    config = ForwarderConfig.model_validate(context.valid_values)
    for keys, message in find_violations(config):
        if not context.has_invalid_key(*keys):
            context.add_error(keys[0], message)

    defaults = context.create_sibling("defaults")
    if isinstance(defaults_block, dict):
        defaults.validate(SubscriptionConfig, translate_subscription(defaults_block))
    elif defaults_block and not context.reject_unresolved("defaults", defaults_block):
        context.add_error("defaults", "must be a block: write defaults { key = value }")

    subscriptions = []
    if subscription_items and isinstance(subscription_items, list):
        configured_brokers = [
            name for name in get_args(BrokerName) if context.has_value(name) or context.has_invalid_key(name)
        ]
        groups = None if context.has_invalid_key("rate-limit-groups") else dict(config.rate_limit_groups)
        subscriptions = build_subscriptions(subscription_items, defaults, configured_brokers, groups)
    elif not context.reject_unresolved("subscriptions", subscription_items):
        context.add_error("subscriptions", f"must list at least one subscription: write {_EXAMPLE}")

    if context.errors:
        raise ConfigError(context.errors)
    unique_warnings = tuple(map(escape_unprintable, dict.fromkeys(warnings)))
    source = replace(source, secret_files=environment.contents)
    return config.model_copy(
        update={"subscriptions": tuple(subscriptions), "warnings": unique_warnings, "source": source}
    )


def _extract_forwarder_block(
    root: dict[str, Any], referenced_keys: set[str], context: ValidationContext
) -> dict[str, Any]:
    """Return a copy of the `forwarder` block of `root`.

    Other top-level keys are allowed, as targets of substitutions. An unreferenced one is an error if it
    belongs inside `forwarder` or looks like a misspelling of it.
    """
    block = root.pop("forwarder", None)
    forwarder_keys = (STAN_BLOCK_KEY, "defaults", "subscriptions", *get_fields(ForwarderConfig))
    for key, value in root.items():
        if key in referenced_keys:
            continue
        if key in forwarder_keys:
            context.add_error(key, "is outside the forwarder block: move it inside forwarder { }")
        elif get_close_matches(key.lower(), ["forwarder"], cutoff=0.8):
            context.add_error(key, "unknown key: did you mean forwarder?")
        context.reject_unresolved(key, value)
    if isinstance(block, dict):
        return dict(block)
    if not context.reject_unresolved("forwarder", block):
        context.add_error("", f"there is no forwarder block: write forwarder {{ {_EXAMPLE} }}")
    raise ConfigError(context.errors)
