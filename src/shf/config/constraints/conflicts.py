"""The rules between subscriptions."""

from collections.abc import Sequence

from shf.config.replies import ReplyRoutes
from shf.config.schema.subscription import SubscriptionConfig
from shf.config.validation import ValidationContext

MAX_DISPLAYED_NAME_LENGTH = 80

type SubscriptionEntry = tuple[SubscriptionConfig, ValidationContext]


def check_duplicates(entries: Sequence[SubscriptionEntry]) -> None:
    """Report each subscription that has the name, consumer position or RabbitMQ queue of an earlier one."""
    contexts_by_name: dict[str, ValidationContext] = {}
    contexts_by_storage_id: dict[str, ValidationContext] = {}
    contexts_by_queue: dict[str, ValidationContext] = {}
    for subscription, context in entries:
        if context.has_invalid_key("subject") and not context.has_value("name"):
            continue
        has_queue = subscription.broker == "rabbitmq" and not context.has_invalid_key("subject", "broker")
        if (
            has_queue
            and (first := contexts_by_queue.setdefault(subscription.subject, context)) is not context
        ):
            context.add_error(
                "subject",
                f"{first.label} reads this queue too, so each would receive only some of its messages: "
                "bind a separate queue for each to the same exchange",
            )
        elif (
            not context.has_invalid_key("name")
            and (first := contexts_by_name.setdefault(subscription.name, context)) is not context
        ):
            context.add_error("name", f"{first.label} has the same name: write a unique name = ... in one")
        elif (
            not context.has_invalid_key("name")
            and (first := contexts_by_storage_id.setdefault(subscription.storage_id, context)) is not context
        ):
            context.add_error("name", f"{first.label} would share its consumer position: write another name")


def check_reply_cycles(entries: Sequence[SubscriptionEntry]) -> None:
    """Report each subscription that would consume its own replies, directly or through others."""
    valid_entries = [entry for entry in entries if not entry[1].has_invalid_key("subject", "broker")]
    for index, cycle in ReplyRoutes([subscription for subscription, _ in valid_entries]).find_cycles():
        route = "".join(f", through {member.name[:MAX_DISPLAYED_NAME_LENGTH]}" for member in cycle)
        _, context = valid_entries[index]
        context.add_error(
            "reply-subject",
            f"would route replies back into this subscription{route}: write a different subject",
        )
