"""The default topology: a subject on a broker, shf, and an endpoint."""

import re

from tests.harness.waiting import DEFAULT_TIMEOUT, wait_until

# Overrides only the defaults of shf that would make a test slow.
_TEST_DEFAULTS = {"rate_limit": "none", "retry": {"initial": "100ms", "max": "1s"}}


def generate_payloads(count, prefix="message"):
    """Return `count` distinct bodies in sorted order."""
    return [f"{prefix}-{index:06}".encode() for index in range(count)]


class SystemUnderTest:
    NAME = "orders"  # the subscription's name, for commands and logs

    def __init__(self, broker, endpoint, shf, subject=None):
        self.broker = broker
        self.endpoint = endpoint
        self.shf = shf
        self.subject = subject or broker.create_subject()
        # The config outside `subscriptions`. Tests can change it before calling `configure`.
        self.forwarder = broker.build_config()
        self._subscription_count = 0

    def build_subscription(self, **overrides):
        """Return the subscription's block with `overrides` applied. A value of None selects shf's default."""
        defaults = {"name": self.NAME, "subject": self.subject, "endpoint": self.endpoint.url}
        retry = overrides.get("retry", {})
        if retry is not None and "schedule" not in retry:
            overrides["retry"] = _TEST_DEFAULTS["retry"] | retry
        if overrides.get("strategy") == "fire-forget":
            overrides["retry"] = None
        # Tests share a broker, and a subscription's state is keyed by its durable name, not by its subject.
        defaults["durable_name"] = re.sub(r"[^A-Za-z0-9]", "-", self.subject)
        return defaults | _TEST_DEFAULTS | overrides | dict.fromkeys(self.broker.unsupported_settings)

    def configure(self, *subscriptions, **overrides):
        """Write the config with `subscriptions`, or else with `build_subscription(**overrides)`."""
        subscriptions = subscriptions or [self.build_subscription(**overrides)]
        self._subscription_count = len(subscriptions)
        self.shf.configure(self.forwarder | {"subscriptions": subscriptions})

    def start(self, *subscriptions, **overrides):
        """Start the daemon and wait until it forwards. With no arguments, the last config is kept."""
        __tracebackhide__ = True
        self._configure_if_needed(subscriptions, overrides)
        daemon = self.shf.start()
        daemon.wait_for_log("forwarding", count=self._subscription_count)
        return daemon

    def drain(self, *subscriptions, **overrides):
        """Like `start`, but run `shf --drain` to completion."""
        __tracebackhide__ = True
        self._configure_if_needed(subscriptions, overrides)
        return self.shf.run("--drain")

    def publish(self, bodies, headers=None):
        """Publish the list `bodies` and return it."""
        self.broker.publish_many(self.subject, bodies, headers)
        return bodies

    @property
    def unfinished_count(self):
        return self.broker.count_unfinished(self.subject)

    def wait_until_finished(self, timeout=DEFAULT_TIMEOUT):
        """Wait until every message is acked in the broker."""
        __tracebackhide__ = True
        self.wait_until_unfinished(0, timeout)

    def wait_until_unfinished(self, count, timeout=DEFAULT_TIMEOUT):
        __tracebackhide__ = True
        wait_until(
            lambda: self.unfinished_count == count,
            f"{count} unfinished messages",
            timeout=timeout,
            state=lambda: f"{self.unfinished_count} unfinished after {len(self.endpoint.requests)} requests",
        )

    def run_dead_command(self, command, *arguments, name=NAME, **options):
        """Run `shf dead COMMAND` on the subscription."""
        __tracebackhide__ = True
        return self.shf.run("dead", command, name, *arguments, **options)

    def list_dead_letters(self, *filters, name=NAME):
        return self.run_dead_command("list", "--json", *filters, name=name).json_lines

    def _configure_if_needed(self, subscriptions, overrides):
        if subscriptions or overrides or not self._subscription_count:
            self.configure(*subscriptions, **overrides)
