"""Applies a subscription's filter and templates to a message."""

from collections.abc import Mapping

from shf.config import BodyConfig, SubscriptionConfig
from shf.core.encoding import decode
from shf.core.models import MAX_HISTORY_ID_LENGTH, DeliveryResult, ErrorKind, Message, Rendering
from shf.http.headers import encode_header_value
from shf.templates.engine import Condition
from shf.templates.errors import RenderError
from shf.templates.formats import (
    FormTemplate,
    HeaderTemplate,
    JsonTemplate,
    TargetTemplate,
    TextTemplate,
    UntypedTemplate,
    XmlTemplate,
    encode_text,
)
from shf.templates.syntax import MESSAGE_VARIABLES, is_template, split_endpoint
from shf.templates.variables import VariableBuilder

_FILTERED = DeliveryResult(None, error_kind=ErrorKind.FILTERED)
_TEMPLATE_TYPES_BY_MEDIA_TYPE = {
    "json": JsonTemplate,
    "x-www-form-urlencoded": FormTemplate,
    "xml": XmlTemplate,
    "html": XmlTemplate,
}


class MessageRenderer:
    def __init__(self, subscription: SubscriptionConfig) -> None:
        target = split_endpoint(subscription.endpoint)[1]
        body, ordering = subscription.body, subscription.ordering
        self._filter = Condition(subscription.filter, MESSAGE_VARIABLES) if subscription.filter else None
        self._target = TargetTemplate("/" + target.removeprefix("/")) if is_template(target) else None
        self._headers = [(name, HeaderTemplate(source)) for name, source in subscription.headers.templates]
        self._body = _select_body_type(subscription, body)(body.source) if body else None
        self._ordering_path = ordering.argument.split(".") if ordering.kind == "json" else []
        history_id = subscription.history and subscription.history.id
        self._history_id = TextTemplate("{{ " + history_id + " }}") if history_id else None
        parts = filter(
            None, [self._history_id, self._target, self._body, *(template for _, template in self._headers)]
        )
        templates = [part.template for part in parts]
        # A message that is filtered has a history too.
        early_templates = filter(
            None, [self._filter, self._history_id.template if self._history_id else None]
        )
        self._parses_before_filter = any("json" in template.names for template in early_templates)
        uses_json = bool(self._ordering_path) or any("json" in template.names for template in templates)
        self._parses_after_filter = uses_json and not self._parses_before_filter
        self._has_rendering = bool(self._target or self._headers or self._body or self._ordering_path)
        self._variables = VariableBuilder([*templates, *filter(None, [self._filter])])

    def render(self, message: Message) -> DeliveryResult | None:
        """Set `message.rendering`, or return why `message` makes no request."""
        key = "filter"
        try:
            variables = self._variables.build_variables(message)
            if self._parses_before_filter:
                self._variables.add_json(variables, message.payload)
            if self._history_id is not None:
                message.history_id = _render_history_id(self._history_id, variables)
            if self._filter is not None and not self._filter.is_true(variables):
                return _FILTERED
            if not self._has_rendering:
                return None
            key = "endpoint"
            if self._parses_after_filter:
                self._variables.add_json(variables, message.payload)
            target = self._target.render(variables).decode() if self._target else ""
            headers = []
            for name, template in self._headers:
                key = f"the header {name}"
                headers.append((name, encode_header_value(decode(template.render(variables)))))
            key = "body"
            body = self._body.render(variables) if self._body else None
            ordering_key = _get_ordering_key(variables, self._ordering_path) if self._ordering_path else None
        except Exception as error:  # No message may crash the worker.
            # The message of an unexpected exception could contain a secret.
            cause = error if isinstance(error, RenderError) else type(error).__name__
            return DeliveryResult(None, error_kind=ErrorKind.INVALID_REQUEST, detail=f"{key}: {cause}")
        message.rendering = Rendering(target, headers, body, ordering_key)
        return None


def _select_body_type(subscription: SubscriptionConfig, body: BodyConfig) -> type[TextTemplate]:
    """Return the template type that escapes values as the body's media type requires."""
    if body.is_json:
        return JsonTemplate
    static_headers = {name.lower(): value for name, value in subscription.headers.static}
    content_type = static_headers.get("content-type", subscription.default_content_type)
    if "/" not in content_type:
        return UntypedTemplate
    media_type = content_type.partition(";")[0].strip().lower()
    types = (value for suffix, value in _TEMPLATE_TYPES_BY_MEDIA_TYPE.items() if media_type.endswith(suffix))
    return next(types, TextTemplate)


def _render_history_id(template: TextTemplate, variables: Mapping[str, object]) -> str | None:
    """A message without an ID is still delivered."""
    try:
        return decode(template.render(variables))[:MAX_HISTORY_ID_LENGTH] or None
    except Exception:
        return None


def _get_ordering_key(variables: Mapping[str, object], path: list[str]) -> str | None:
    """Messages without the value share one key, like those without an ordering header."""
    value = variables.get("json")
    for name in path:
        if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        else:
            value = dict.get(value, name) if isinstance(value, dict) else None
    return None if value is None else decode(encode_text(value))
