"""Regenerates the reference at the end of docs/configuration.md from the config models."""

import json
from collections.abc import Iterator
from pathlib import Path

from shf.config import ConfigModel, ForwarderConfig, SubscriptionConfig
from shf.config.validation import get_fields, get_nested_model

PAGE_PATH = Path(__file__).parent.parent / "docs" / "configuration.md"
MARKER = "<!-- scripts/config_reference.py writes everything below this line. -->\n"


def render_page(page: str) -> str:
    """Return `page` with the text after `MARKER` regenerated."""
    guide = page[: page.index(MARKER)]
    models_by_title = {
        "Keys of `forwarder`": ForwarderConfig,
        "Keys of a subscription, and of `defaults`": SubscriptionConfig,
    }
    return guide + MARKER + "".join(_render_table(title, model) for title, model in models_by_title.items())


def _render_table(title: str, model: type[ConfigModel]) -> str:
    rows = "".join(
        f"| `{key}` | {default} | {description} |\n" for key, default, description in _list_rows(model, "")
    )
    return f"\n### {title}\n\n| Key | Default | Description |\n|---|---|---|\n{rows}"


def _list_rows(model: type[ConfigModel], prefix: str) -> Iterator[tuple[str, str, str | None]]:
    defaults = model.model_construct().model_dump(mode="json", by_alias=True)
    for key, field_info in get_fields(model).items():
        default = "required" if field_info.is_required() else _format_default(defaults[key])
        # The description of `broker` says how the loader chooses it.
        yield prefix + key, "" if key == "broker" else default, field_info.description
        if nested_model := get_nested_model(field_info):
            yield from _list_rows(nested_model, f"{prefix}{key}.")


def _format_default(default: object) -> str:
    if default in (None, "") or isinstance(default, dict):
        return ""
    if isinstance(default, float):
        return f"`{default:g}`"
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(PAGE_PATH.read_text(encoding="utf-8")), encoding="utf-8")
