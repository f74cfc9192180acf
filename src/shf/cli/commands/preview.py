"""`shf preview`."""

import asyncio
import os
import secrets
import sys
import time
from functools import partial
from pathlib import Path

import click
import uvloop

from shf.cli.bootstrap import find_subscription, load_command_config
from shf.cli.errors import BadInputError, translate_config_error
from shf.cli.options import conf_option, header_option, subscription_argument
from shf.cli.preview_format import describe_settlement, format_request
from shf.config import ConfigError, ForwarderConfig, SubscriptionConfig
from shf.core.encoding import decode, escape_lines
from shf.core.logging import configure_logging
from shf.core.models import MAX_STORED_RESPONSE_BYTES, DeliveryResult, ErrorKind, HeaderPairs, Message
from shf.core.subjects import is_covered, is_literal
from shf.daemon.handler_factory import HandlerFactory, create_renderer
from shf.delivery.batch import Batch, find_invalid_json
from shf.http.errors import InvalidRequestError
from shf.http.handler import create_invalid_request_result
from shf.http.request import Request, SendRequest, create_request_builder
from shf.request_queue.request_builder import QueuedRequestBuilder
from shf.request_queue.schema import parse_request


@click.command("preview")
@subscription_argument
@click.argument("data", required=False)
@conf_option
@click.option("--subject", help="The message's subject, for a subscription with wildcards.")
@header_option
@click.option("--send", "should_send", is_flag=True, help="Also send it, and show the response.")
def command(
    subscription_name: str,
    data: str | None,
    config_path: Path | None,
    subject: str | None,
    headers: HeaderPairs,
    should_send: bool,
) -> None:
    """Show the request that DATA, or else standard input, would make. It needs no broker.

    Exits with 1 if the message would be retried, dead-lettered or dropped after a failure.
    """
    config = load_command_config(config_path)
    subscription = find_subscription(config, subscription_name)
    configure_logging("error", "text")
    payload = sys.stdin.buffer.read() if data is None else os.fsencode(data)
    message = _create_message(subscription, _select_subject(subscription, subject), payload, headers)
    try:
        result = uvloop.run(_preview_message(config, subscription, message, should_send=should_send))
    except ConfigError as error:
        raise translate_config_error(error) from None
    if result is not None:
        click.echo(describe_settlement(subscription, message, result))
        is_acked = result.status in subscription.healthy_status or result.error_kind is ErrorKind.FILTERED
        click.get_current_context().exit(0 if is_acked else 1)


def _select_subject(subscription: SubscriptionConfig, subject: str | None) -> str:
    subject = subject or subscription.subjects[0]
    if subscription.broker == "nats" and not (
        is_literal(subject) and is_covered(subject, subscription.subjects)
    ):
        raise BadInputError(f"--subject must match {subscription.subject} and contain no wildcards")
    return subject


def _create_message(
    subscription: SubscriptionConfig, subject: str, payload: bytes, headers: HeaderPairs
) -> Message:
    timestamp = time.time_ns()
    sequence = {"nats": "1", "redis": f"{timestamp // 10**6}-0"}.get(subscription.broker)
    # A new key each time, or a receiver would ignore the second preview as a duplicate.
    return Message(subject, payload, headers, sequence, timestamp, f"preview-{secrets.token_hex(8)}", 1)


async def _preview_message(
    config: ForwarderConfig, subscription: SubscriptionConfig, message: Message, *, should_send: bool
) -> DeliveryResult | None:
    """Print the request, and return its result, or None if it was only printed."""
    request = await _build_request(subscription, message)
    if isinstance(request, DeliveryResult):
        return request
    body = request.body

    async def print_and_send(send: SendRequest, request: Request) -> DeliveryResult:
        click.echo(format_request(request, body, subscription, factory.redactor))
        return await send(request) if should_send else DeliveryResult(None)

    async with HandlerFactory() as factory:
        with factory.reconfigure(config):
            tokens = factory.get_token_cache(subscription) if should_send else None
        while tokens and (delay := tokens.poll_token(time.monotonic())):
            if tokens.last_error:
                return DeliveryResult(None, error_kind=ErrorKind.NO_TOKEN, detail=tokens.last_error)
            await asyncio.sleep(delay)
        send = factory.create_request_sender(
            subscription, tokens, lambda send: partial(print_and_send, send), MAX_STORED_RESPONSE_BYTES
        )
        result = await send(request)
    if not should_send:
        return None
    response_body = result.body
    if (response := result.response) and not response_body:
        is_complete = len(response.body) <= MAX_STORED_RESPONSE_BYTES
        response_body = factory.redactor.redact_with(response.secrets, response.body, is_complete=is_complete)
    click.echo(escape_lines(f"\nResponse:\n{decode(response_body)}\n" if response_body else ""))
    return result


async def _build_request(subscription: SubscriptionConfig, message: Message) -> Request | DeliveryResult:
    """Return the request, or why `message` makes none."""
    if (render := create_renderer(subscription)) and (result := render(message)):
        return result
    if subscription.batch:
        if failures := await find_invalid_json([message]):
            return failures[message]
        message = Batch([message], subscription.batch)
    try:
        if subscription.requests:
            return QueuedRequestBuilder(subscription).build_request(parse_request(message.payload), message)
        return create_request_builder(subscription)(message)
    except InvalidRequestError as error:
        return await create_invalid_request_result(error)
