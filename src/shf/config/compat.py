"""Translates the forms that only stan-http-forwarder's configs use into shf's schema."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from shf.core.units import parse_duration

if TYPE_CHECKING:
    from shf.config.validation import ValidationContext

STAN_BLOCK_KEY = "stan"
# Unknown keys that cause a warning, not an error. stan-http-forwarder's example config sets
# queue-group-name, which stan-http-forwarder ignores too.
IGNORED_KEY_WARNINGS = {"queue-group-name": "has no effect: remove it, or write queue-group"}

# stan-http-forwarder reads a timeout without a unit as nanoseconds. A value below 1 ms was meant in another
# unit, so it remains an error.
_NANOSECOND_TIMEOUT_PATTERN = re.compile(r"[1-9][0-9]{6,}")


def translate_stan_block(data: dict[str, Any], context: ValidationContext) -> None:
    """Rename `stan` to `nats` in the `forwarder` block `data`, and remove its `cluster-id`."""
    if STAN_BLOCK_KEY in data:
        if "nats" in data:
            context.add_error(STAN_BLOCK_KEY, "is an alias of the nats block: keep one of the two")
        data.setdefault("nats", data.pop(STAN_BLOCK_KEY))
    if isinstance(nats_block := data.get("nats"), dict):
        # NATS Streaming required a cluster ID. JetStream has no equivalent.
        context.reject_unresolved("nats.cluster-id", nats_block.get("cluster-id"))
        data["nats"] = {key: value for key, value in nats_block.items() if key != "cluster-id"}


def translate_subscription(data: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a subscription or `defaults` block, with stan-http-forwarder's values translated."""
    data = dict(data)
    # stan-http-forwarder does not distinguish a zero or an empty list from a missing key.
    if data.get("healthy-status") == []:
        del data["healthy-status"]
    if isinstance(timeout := data.get("timeout"), str):
        if _NANOSECOND_TIMEOUT_PATTERN.fullmatch(timeout):
            data["timeout"] = f"{timeout}ns"
        elif _is_zero_duration(timeout):
            del data["timeout"]
    return data


def _is_zero_duration(text: str) -> bool:
    with suppress(ValueError):
        return parse_duration(text) == 0
    return False
