"""Terminal output: confirmation prompts, progress bars and counts."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import click
lazy from rich.console import Console
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from shf.cli.errors import BadInputError


def confirm_or_abort(question: str) -> None:
    """Prompt with `question`, and end the command unless the user confirms."""
    if not sys.stdin.isatty():
        raise BadInputError(f"{question} Cannot prompt, as standard input is not a terminal: add --yes.")
    click.confirm(question, abort=True, err=True)


@contextmanager
def show_progress(label: str, total: int | None, *, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a progress bar by a count. The bar appears only on a terminal."""
    if not (show and sys.stderr.isatty()):
        yield lambda _completed_count: None
        return
    columns = label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task_id = progress.add_task(label, total=total)
        yield lambda completed_count: progress.advance(task_id, completed_count)


class _Row(Protocol):
    def to_summary_dict(self) -> dict[str, Any]: ...


def create_page_printer[T: _Row](
    header: str, format_row: Callable[[T], str], *, as_json: bool
) -> Callable[[list[T]], None]:
    """Return a function that prints rows as JSON lines, or as a table with `header` before the first."""
    pending_header = [] if as_json else [header]

    def print_page(rows: list[T]) -> None:
        lines = [json.dumps(row.to_summary_dict()) if as_json else format_row(row) for row in rows]
        click.echo("\n".join(pending_header + lines))
        pending_header.clear()

    return print_page


def pluralize(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, such as "1 message" or "1,200 messages"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
