"""Builds each subscription by merging it with the `defaults` block."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

from shf.config.applicability import REQUIRES_EXPLICIT_OPT_OUT, find_inapplicable_keys, pop_dotted_key
from shf.config.compat import translate_subscription
from shf.config.constraints.blocks import find_violations
from shf.config.constraints.conflicts import (
    MAX_DISPLAYED_NAME_LENGTH,
    SubscriptionEntry,
    check_duplicates,
    check_reply_cycles,
)
from shf.config.constraints.subscription import find_ineffective_keys
from shf.config.schema.start import EntryId
from shf.config.schema.subscription import SubscriptionConfig
from shf.config.validation import ValidationContext
from shf.core.units import Rate

# An example also replaces a missing or invalid value, so that the remaining constraints can be checked.
_REQUIRED_KEY_EXAMPLES = {"subject": "orders.created", "endpoint": "http://localhost:8080/hook"}
# Values that turn a feature off, and so are valid where their key is not supported.
_NO_OP_VALUES = {("start", "all"), ("ordering", "none"), ("requests", "none"), ("outage", "none")}


def build_subscriptions(
    items: list[Any],
    defaults: ValidationContext,
    configured_brokers: Sequence[str],
    rate_limit_groups: Mapping[str, Rate] | None,
) -> list[SubscriptionConfig]:
    """Build a subscription from each of `items`. The result is valid only if `defaults.errors` is empty.

    `rate_limit_groups` is None if that block is invalid.
    """
    entries: list[SubscriptionEntry] = []
    for number, item in enumerate(items, start=1):
        context = defaults.create_sibling(_format_label(number, item))
        if isinstance(item, dict):
            context.validate(SubscriptionConfig, translate_subscription(item))
            entries.append((_build_subscription(context, defaults, configured_brokers), context))
        elif not context.reject_unresolved("", item):
            context.add_error("", "must be a block: write { subject = ..., endpoint = ... }")
    entries = _derive_names(entries)
    if rate_limit_groups is not None:
        entries = list(_apply_groups(entries, rate_limit_groups))
    check_duplicates(entries)
    check_reply_cycles(entries)
    return [subscription for subscription, _ in entries]


def _apply_groups(
    entries: Sequence[SubscriptionEntry], groups: Mapping[str, Rate]
) -> Iterator[SubscriptionEntry]:
    """Give each member of a rate limit group the group's rate."""
    brokers_by_group: dict[str, str] = {}
    for subscription, context in entries:
        name = subscription.rate_limit_group
        if name is not None and name in groups:
            if brokers_by_group.setdefault(name, subscription.broker) != subscription.broker:
                context.add_error(
                    "rate-limit-group",
                    "has members on another broker, but replicas coordinate through one: split the group",
                )
            update: dict[str, object] = {"group_rate": groups[name]}
            if "rate_limit" not in subscription.model_fields_set:
                update["rate_limit"] = None
            subscription = subscription.model_copy(update=update)
        elif name is not None:
            context.add_error(
                "rate-limit-group",
                f'is not defined: add rate-limit-groups {{ {name} = "100/1s" }} to forwarder',
            )
        yield subscription, context


def _derive_names(entries: Sequence[SubscriptionEntry]) -> list[SubscriptionEntry]:
    """Name the unnamed subscriptions that share a subject: SUBJECT@DURABLE-NAME, @QUEUE-GROUP or both."""
    groups: defaultdict[str, list[int]] = defaultdict(list)
    for index, (subscription, _) in enumerate(entries):
        if "name" not in subscription.model_fields_set:
            groups[subscription.name].append(index)
    named_entries = list(entries)
    for indexes in groups.values():
        distinct_fields = [
            field
            for field in ("durable_name", "queue_group")
            if len({getattr(entries[index][0], field) for index in indexes}) > 1
        ]
        for index in indexes if distinct_fields else ():
            subscription, context = entries[index]
            name = "@".join(getattr(subscription, field) for field in ("name", *distinct_fields))
            update = {"name": name, "storage_name": subscription.name}
            named_entries[index] = subscription.model_copy(update=update), context
    return named_entries


def _format_label(number: int, item: object) -> str:
    name = item.get("name") or item.get("subject") if isinstance(item, dict) else None
    # A URL under the wrong key may contain a password.
    if name and isinstance(name, str) and "://" not in name:
        return f"subscription {number} ({name[:MAX_DISPLAYED_NAME_LENGTH]})"
    return f"subscription {number}"


def _build_subscription(
    context: ValidationContext, defaults: ValidationContext, configured_brokers: Sequence[str]
) -> SubscriptionConfig:
    context.invalid_keys |= {key for key in defaults.invalid_keys if not context.has_value(key)}
    data = _merge_blocks(defaults.valid_values, context.valid_values)
    is_request_queue = isinstance(data.get("requests"), dict) or context.has_invalid_key("requests")
    if is_request_queue and not context.has_value("endpoint"):
        data.pop("endpoint", None)
    for key, example in _REQUIRED_KEY_EXAMPLES.items():
        if is_request_queue and key == "endpoint":
            continue
        if key not in data and not context.has_invalid_key(key):
            context.reject_key(key, f'is required, and is missing or empty: write {key} = "{example}"')
        data.setdefault(key, example)
    data["broker"] = _select_broker(data.get("broker"), context, defaults, configured_brokers)

    _remove_inapplicable_keys(data, context)
    has_destination = "requests" in data or "endpoint" in data
    if is_request_queue and not (has_destination or context.has_value("requests") or context.invalid_keys):
        context.reject_key(
            "endpoint", "is required, as the requests block of defaults does not apply here: add it"
        )
    subscription = _reset_inapplicable_defaults(SubscriptionConfig.model_validate(data), context)

    for keys, message in (*find_violations(subscription), *find_ineffective_keys(subscription, context)):
        if not context.has_invalid_key(*keys):
            # ConfigError removes duplicates, so an error in `defaults` is reported only once.
            (context if any(map(context.has_value, keys)) else defaults).add_error(keys[0], message)
    return subscription


def _merge_blocks(defaults: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = deepcopy(defaults)
    for key, value in overrides.items():
        are_both_blocks = isinstance(merged.get(key), dict) and isinstance(value, dict)
        merged[key] = _merge_blocks(merged[key], value) if are_both_blocks else deepcopy(value)
    return merged


def _select_broker(
    value: str | None,
    context: ValidationContext,
    defaults: ValidationContext,
    configured_brokers: Sequence[str],
) -> str:
    """Return the broker that `value`, the merged `broker` key, selects."""
    if value is None:
        if len(configured_brokers) > 1 and not context.has_invalid_key("broker"):
            choices = " or ".join(configured_brokers)
            context.reject_key("broker", f"is required with several brokers: write broker = {choices}")
        return configured_brokers[0] if configured_brokers else "nats"
    broker = value.strip().lower()
    if broker not in (*configured_brokers, "nats"):
        (context if context.has_value("broker") else defaults).add_error(
            "broker", f"there is no {broker} block: add {broker} {{ url = ... }} to forwarder"
        )
    return broker


def _remove_inapplicable_keys(data: dict[str, Any], context: ValidationContext) -> None:
    broker = "" if context.has_invalid_key("broker") else data["broker"]
    strategy = "" if context.has_invalid_key("strategy") else data.get("strategy", "ack").strip().lower()
    for key, message in find_inapplicable_keys(broker, strategy):
        value = pop_dotted_key(data, key)
        is_empty = not value and not (value == {} and key in ("requests", "history"))
        is_no_op = is_empty or (key, str(value).strip().lower()) in _NO_OP_VALUES
        if not is_no_op and (context.has_value(key) or key in REQUIRES_EXPLICIT_OPT_OUT):
            context.add_error(key, message)


def _reset_inapplicable_defaults(
    subscription: SubscriptionConfig, context: ValidationContext
) -> SubscriptionConfig:
    """Reset an inherited entry ID outside Redis, and an inherited `routing-key` without an `exchange`."""
    has_foreign_entry_id = isinstance(subscription.start, EntryId) and subscription.broker != "redis"
    if has_foreign_entry_id and not context.has_value("start"):
        subscription = subscription.model_copy(update={"start": "all"})
    if not subscription.exchange and not context.has_value("routing-key"):
        subscription = subscription.model_copy(update={"routing_key": None})
    return subscription
