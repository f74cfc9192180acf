"""Helpers that query and reload a running daemon."""

import signal

from prometheus_client.parser import text_string_to_metric_families

from tests.harness import SystemUnderTest, wait_until

DEAD_LETTER_WITHOUT_RETRY = {"dead_letter": {"on_status": [400, 422]}}


class AdminClient:
    def __init__(self, client):
        self.client = client
        self.url = str(client.base_url)

    def get(self, path, **query):
        return self.client.get(path, params={"subscription": SystemUnderTest.NAME} | query)

    def post(self, path, **query):
        return self.client.post(path, params={"subscription": SystemUnderTest.NAME} | query)

    def get_status(self):
        return {row["name"]: row for row in self.get("/api/status").json()}

    def wait_for_states(self, states):
        __tracebackhide__ = True
        wait_until(
            lambda: states.items() <= {name: row["state"] for name, row in self.get_status().items()}.items(),
            f"the states {states}",
            state=self.get_status,
        )

    def get_samples(self):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def get_metric(self, name, **labels):
        matching_samples = (
            sample for sample in self.get_samples() if labels.items() <= sample.labels.items()
        )
        return next((sample.value for sample in matching_samples if sample.name == name), None)


def get_cli_status(shf, *arguments, **options):
    return {row["name"]: row for row in shf.run("status", "--json", *arguments, **options).json_lines}


def reload_config(daemon):
    """Send SIGHUP, and return the resulting `reloaded` log record."""
    __tracebackhide__ = True
    reload_count = len(daemon.get_logs("reloaded"))
    daemon.send_signal(signal.SIGHUP)
    return daemon.wait_for_log("reloaded", count=reload_count + 1)
