"""The options that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click


def create_parser_callback(
    parse: Callable[[Any], object],
) -> Callable[[click.Context, click.Parameter, Any], object]:
    """Return an option callback that applies `parse`, and reports its ValueError as a usage error."""

    def parse_value(_context: click.Context, _option: click.Parameter, value: Any) -> object:
        try:
            return None if value is None else parse(value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return parse_value


def _inherit_config_path(
    context: click.Context, _option: click.Parameter, config_path: Path | None
) -> Path | None:
    """Default to the parent command's value, so that `shf -conf FILE check` works too."""
    return config_path or (context.parent.params["config_path"] if context.parent else None)


def _parse_headers(
    _context: click.Context, _option: click.Parameter, lines: tuple[str, ...]
) -> list[tuple[str, str]]:
    matches = [re.fullmatch(r"([A-Za-z0-9!#$%&'*+.^_`|~-]+):([^\r\n]*)", line) for line in lines]
    if not all(matches):
        raise click.BadParameter("expected 'Name: value', on one line")
    return [(match[1], match[2].strip()) for match in matches if match]


conf_option = click.option(
    "-conf",
    "--conf",
    "config_path",
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    callback=_inherit_config_path,
    help="The config file. Default: the text in $CONFIG, else ./config.conf.",
)
subscription_argument = click.argument("subscription_name", metavar="SUBSCRIPTION")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object per line.")
dry_run_option = click.option("--dry-run", is_flag=True, help="List what would be affected; change nothing.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not prompt for confirmation.")
header_option = click.option(
    "-H",
    "--header",
    "headers",
    metavar="'NAME: VALUE'",
    multiple=True,
    callback=_parse_headers,
    help="Add a header. Repeatable.",
)
