"""Formats dead letters for a terminal. Control characters from a message or a response are escaped."""

from shf.core.encoding import decode, escape_unprintable
from shf.core.timestamps import format_timestamp
from shf.dead_letters.views import DeadLetterView

MAX_DISPLAYED_PAYLOAD_BYTES = 4096

_ROW_TEMPLATE = "{:<15}  {:<20}  {:>8}  {:<24}  {}"
TABLE_HEADER = _ROW_TEMPLATE.format("ID", "DIED", "ATTEMPTS", "SUBJECT", "REASON")


def format_row(view: DeadLetterView) -> str:
    timestamp = format_timestamp(view.failed_at, "seconds")
    request_name = view.get_request_name()
    reason = f"{view.reason} ({request_name})" if request_name else view.reason
    row = _ROW_TEMPLATE.format(view.id, timestamp, view.attempt_count, view.subject, reason)
    return escape_unprintable(row)


def format_details(view: DeadLetterView) -> str:
    headers, payload = view.get_redacted_content()
    payload_lines = _decode_lines(payload[:MAX_DISPLAYED_PAYLOAD_BYTES])
    if len(payload) > MAX_DISPLAYED_PAYLOAD_BYTES:
        payload_lines.append("... (truncated: --payload writes all of it)")
    lines = [f"{name:<10} {value}" for name, value in view.to_summary_dict().items() if value is not None]
    lines += _format_section("headers", [f"{name}: {value}" for name, value in headers])
    lines += _format_section("response", _decode_lines(view.response))
    lines += _format_section("payload", payload_lines)
    return "\n".join(map(escape_unprintable, lines)) + "\n"


def _decode_lines(content: bytes) -> list[str]:
    return [decode(line) for line in content.replace(b"\r\n", b"\n").split(b"\n")] if content else []


def _format_section(title: str, lines: list[str]) -> list[str]:
    return [title, *(f"  {line}" for line in lines)] if lines else []
