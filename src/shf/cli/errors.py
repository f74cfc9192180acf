"""The errors that end a command with exit code 2."""

import click

from shf.config import ConfigError


class BadInputError(click.ClickException):
    """The config or an argument is invalid."""

    exit_code = 2


def translate_config_error(error: ConfigError) -> BadInputError:
    """Return an error that lists each problem of `error` on its own line."""
    count_text = "1 problem" if len(error.errors) == 1 else f"{len(error.errors)} problems"
    return BadInputError("\n  ".join([f"the config has {count_text}:", *error.errors]))
