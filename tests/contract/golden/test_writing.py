"""The current code writes every name and field that the released version wrote. It may add others."""

import re

from tests.contract.golden import nats_state, rabbitmq_state, redis_state
from tests.contract.golden.files import read_fixture
from tests.contract.golden.scenario import write_state
from tests.contract.golden.schema import mask_timestamps

STATE_MODULES = {"nats": nats_state, "redis": redis_state, "rabbitmq": rabbitmq_state}


def test_written_state_is_superset_of_recorded_state(empty_deployment, broker_kind):
    module = STATE_MODULES[broker_kind]
    recorded_lines = set(map(mask_timestamps, module.describe_state(read_fixture(broker_kind, "state"))))

    write_state(empty_deployment)

    written_lines = set(
        map(mask_timestamps, module.describe_state(module.dump_state(empty_deployment.broker)))
    )
    if broker_kind == "rabbitmq":  # A key is opaque to its readers, and now ends in a hash of the payload.
        written_lines = {re.sub(r"(field key = '.*)-[0-9a-f]{16}'", r"\1'", line) for line in written_lines}
    missing_lines, added_lines = (
        sorted(recorded_lines - written_lines),
        sorted(written_lines - recorded_lines),
    )
    assert not missing_lines, "\n".join(["Missing:", *missing_lines, "Added (allowed):", *added_lines])
