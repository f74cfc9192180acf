"""`shf queue`: parses the arguments for `AsyncRequestQueue`, and prints its results."""

import json
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any

import click

from shf.brokers.request_store import QueuedRequestInfo
from shf.cli.bootstrap import find_subscription, load_command_config, run_coroutine
from shf.cli.errors import BadInputError
from shf.cli.options import (
    conf_option,
    create_parser_callback,
    header_option,
    json_option,
    subscription_argument,
    yes_option,
)
from shf.cli.output import confirm_or_abort, pluralize, show_progress
from shf.core.encoding import decode, escape_unprintable
from shf.core.models import HeaderPairs
from shf.core.timestamps import format_timestamp
from shf.core.units import parse_duration
from shf.http.errors import InvalidRequestError
from shf.request_queue.client import AsyncRequestQueue, QueueSnapshot
from shf.request_queue.errors import RequestQueueError, UnsupportedSubscriptionError
from shf.request_queue.listings import PendingRequest

_ROW_FORMAT = "{:<24}  {:<20}  {:<7}  {:<7}  {}"

request_argument = click.argument("request_name", metavar="NAME")


@click.group("queue")
@conf_option
def command(config_path: Path | None) -> None:
    """Manage a request queue, whether or not a daemon is running."""


@command.command("add")
@subscription_argument
@click.argument("url")
@conf_option
@click.option("--name", "request_name", help="The request's name. Default: a random name.")
@click.option("-X", "--method", help="The HTTP method. Default: POST with a body, else GET.")
@header_option
@click.option("--form", metavar="KEY=VALUE", multiple=True, help="A field of a form body. Repeatable.")
@click.option("--json", "json_text", metavar="TEXT", help="A JSON body.")
@click.option("--data", metavar="TEXT", help="A raw body.")
@click.option(
    "--delay",
    callback=create_parser_callback(parse_duration),
    help="Send it after this duration, such as 1h.",
)
def add_request(
    subscription_name: str,
    config_path: Path | None,
    request_name: str | None,
    delay: float | None,
    **request_options: Any,
) -> None:
    """Queue a request. Fails if a request with the same name is still queued."""
    fields = _build_request_fields(**request_options)
    queued_name = _run_with_client(
        config_path, subscription_name, lambda client: client.add(**fields, name=request_name, delay=delay)
    )
    click.echo(f"Queued {queued_name}.")


@command.command("list")
@subscription_argument
@conf_option
@json_option
def list_requests(subscription_name: str, config_path: Path | None, as_json: bool) -> None:
    """List the unfinished requests, with their credentials redacted."""

    async def print_requests(client: AsyncRequestQueue) -> int:
        request_count = 0
        with show_progress("Reading", None, show=not sys.stdout.isatty()) as advance:
            async with aclosing(client.scan_requests(advance)) as pages:
                async for page in pages:
                    if not (request_count or as_json):
                        click.echo(_ROW_FORMAT.format("NAME", "QUEUED", "STATE", "METHOD", "URL"))
                    click.echo("\n".join(_format_request(request, as_json) for request in page))
                    request_count += len(page)
        return request_count

    if not _run_with_client(config_path, subscription_name, print_requests) and not as_json:
        click.echo("No requests are queued.")


@command.command("delete")
@subscription_argument
@request_argument
@conf_option
@yes_option
def delete_request(subscription_name: str, request_name: str, config_path: Path | None, yes: bool) -> None:
    """Delete a queued request, so that it is never sent."""

    async def find_request_ids(client: AsyncRequestQueue) -> list[str]:
        with show_progress("Searching", None) as advance:
            return await client.find_request_ids(request_name, advance)

    if not (request_ids := _run_with_client(config_path, subscription_name, find_request_ids)):
        raise click.ClickException(escape_unprintable(f"no request named {request_name} is queued"))
    count_text = pluralize(len(request_ids), "request")
    if not yes:
        confirm_or_abort(escape_unprintable(f"Permanently delete {count_text} named {request_name}?"))
    _run_with_client(config_path, subscription_name, lambda client: client.delete_requests(request_ids))
    click.echo(f"Deleted {count_text}.")


@command.command("clear")
@subscription_argument
@conf_option
@yes_option
def clear_queue(subscription_name: str, config_path: Path | None, yes: bool) -> None:
    """Delete all queued requests. Dead letters and stored responses are not deleted."""

    async def take_snapshot(client: AsyncRequestQueue) -> QueueSnapshot:
        with show_progress("Counting", None) as advance:
            return await client.take_snapshot(advance)

    async def delete_all(client: AsyncRequestQueue) -> int:
        with show_progress("Deleting", None) as advance:
            return await client.clear(snapshot, advance)

    snapshot = _run_with_client(config_path, subscription_name, take_snapshot)
    deleted_count = 0
    if snapshot.request_count:
        if not yes:
            count_text = pluralize(snapshot.request_count, "request")
            confirm_or_abort(escape_unprintable(f"Permanently delete {count_text} of {subscription_name}?"))
        deleted_count = _run_with_client(config_path, subscription_name, delete_all)
    click.echo(f"Deleted {pluralize(deleted_count, 'request')}.")


@command.command("response")
@subscription_argument
@request_argument
@conf_option
@json_option
@click.option(
    "--payload", "body_only", is_flag=True, help="Write only the body, and redact only the config's secrets."
)
def show_response(
    subscription_name: str, request_name: str, config_path: Path | None, as_json: bool, body_only: bool
) -> None:
    """Show the last response to the request called NAME."""
    if body_only and as_json:
        raise click.UsageError("--payload cannot be combined with --json")
    response = _run_with_client(
        config_path, subscription_name, lambda client: client.get_response(request_name)
    )
    if response is None:
        raise click.ClickException(escape_unprintable(f"no response is stored for {request_name}"))
    metadata = {
        "name": request_name,
        "status": response.status,
        "attempt": response.attempt,
        "received": format_timestamp(response.received_at),
        "truncated": response.is_truncated,
    }
    if as_json:
        click.echo(json.dumps(metadata | {"body": response.redacted_body.decode(errors="replace")}))
    elif body_only and not sys.stdout.isatty():
        click.echo(response.body, nl=False)
    else:
        lines = [] if body_only else [*(f"{key:<10} {value}" for key, value in metadata.items()), ""]
        lines += decode(response.body if body_only else response.redacted_body).splitlines()
        click.echo("\n".join(map(escape_unprintable, lines)))


def _build_request_fields(
    url: str,
    method: str | None,
    headers: HeaderPairs,
    form: Sequence[str],
    json_text: str | None,
    data: str | None,
) -> dict[str, Any]:
    if bool(form) + (json_text is not None) + (data is not None) > 1:
        raise click.UsageError("only one of --form, --json and --data is allowed")
    if not all("=" in field for field in form):
        raise click.UsageError("--form must have the format KEY=VALUE")
    form_pairs = [(key, value) for key, _, value in (field.partition("=") for field in form)]
    fields = {
        "url": url,
        "method": method,
        "headers": _group_by_key(headers),
        "form": _group_by_key(form_pairs),
        "body": data,
        "json": None if json_text is None else _parse_json_body(json_text),
    }
    return {key: value for key, value in fields.items() if value is not None}


def _parse_json_body(json_text: str) -> Any:
    try:
        value = json.loads(json_text)
    except ValueError as error:
        raise click.UsageError(f"--json is not valid JSON: {error}") from None
    except RecursionError:
        raise click.UsageError("--json is nested too deeply") from None
    if value is None:
        raise click.UsageError("--json null would send no body: use --data null, with a Content-Type")
    return value


def _group_by_key(pairs: HeaderPairs) -> dict[str, str | list[str]] | None:
    """Return `pairs` as a dict in which a repeated key has a list of values, or None if there are none."""
    groups: dict[str, list[str]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return {key: values if len(values) > 1 else values[0] for key, values in groups.items()} or None


def _format_request(info: QueuedRequestInfo, as_json: bool) -> str:
    request = PendingRequest.from_info(info)
    if as_json:
        fields = {name: getattr(request, name) for name in ("name", "method", "url", "state")}
        fields["published"] = format_timestamp(info.published_at)
        if request.not_before is not None:
            fields["not_before"] = format_timestamp(int(request.not_before.timestamp() * 1e9))
        return json.dumps(fields)
    published_at = format_timestamp(info.published_at, "seconds")
    cells = request.name, published_at, request.state, request.method, request.url
    return escape_unprintable(_ROW_FORMAT.format(*(cell or "-" for cell in cells)))


def _run_with_client[T](
    config_path: Path | None, subscription_name: str, operation: Callable[[AsyncRequestQueue], Awaitable[T]]
) -> T:
    """Run `operation` with the subscription's client, and translate its errors into exit codes."""
    config = load_command_config(config_path)

    async def run_operation() -> T:
        async with AsyncRequestQueue(config, find_subscription(config, subscription_name).name) as client:
            return await operation(client)

    try:
        return run_coroutine(run_operation())
    except InvalidRequestError as error:
        raise BadInputError(f"invalid request: {error}") from None
    except UnsupportedSubscriptionError as error:
        raise BadInputError(escape_unprintable(str(error))) from None
    except RequestQueueError as error:
        raise click.ClickException(escape_unprintable(str(error))) from None
