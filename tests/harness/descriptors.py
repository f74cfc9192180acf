"""Runs a consumer in a process that has no file descriptor left."""

import subprocess
import sys
from pathlib import Path

_CHILD_SCRIPT = Path(__file__).with_name("descriptors_child.py")


def consume_without_descriptors(config_path):
    """Return the error of a connect without descriptors, and the payload of a later fetch without any."""
    # -P: otherwise the harness's nats.py and redis.py would shadow the client libraries.
    command = [sys.executable, "-P", _CHILD_SCRIPT, config_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()
