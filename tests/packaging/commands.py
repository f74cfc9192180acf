"""Runs installers and installed programs outside the checkout's virtual environment."""

import os
import subprocess
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[2]

_EXCLUDED_VARIABLES = (
    "CONFIG",
    "GIT_DIR",
    "GIT_INDEX_FILE",
    "PYTHONPATH",
    "UV_PROJECT_ENVIRONMENT",
    "VIRTUAL_ENV",
)


def run_command(*command, cwd, env=None, expect=0):
    """Run `command`, assert that its exit code is `expect`, and return its stdout and stderr."""
    __tracebackhide__ = True
    inherited_env = {name: value for name, value in os.environ.items() if name not in _EXCLUDED_VARIABLES}
    result = subprocess.run(
        [str(argument) for argument in command],
        cwd=cwd,
        env=inherited_env | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == expect, f"{result.args} exited with {result.returncode}\n{result.stdout}"
    return result.stdout
