"""Validates plain data against a model one key at a time, so that one error never hides another."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, get_args
lazy from difflib import get_close_matches

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from shf.config.compat import IGNORED_KEY_WARNINGS
from shf.config.hocon.substitution import find_unresolved
from shf.config.schema.base import ConfigModel
from shf.config.schema.forwarder import ForwarderConfig
from shf.config.schema.subscription import SubscriptionConfig

_MAX_DISPLAYED_KEY_LENGTH = 60
# By pydantic's error type. The placeholders are keys of the error's `ctx`.
_ERROR_TEMPLATES = {
    "bool_parsing": "must be true or false",
    "int_parsing": "must be an integer, such as 3",
    "int_type": "must be an integer, such as 3",
    "float_parsing": "must be a number, such as 0.5 or 2",
    "finite_number": "must be a number, such as 0.5 or 2",
    "greater_than": "must be above {gt:g}",
    "greater_than_equal": "must be at least {ge:g}",
    "less_than_equal": "must be at most {le:,.0f}",
    "literal_error": "must be {expected}",
    "model_type": "must be a block: write { key = value }",
    "tuple_type": "must be a list: write [first, second]",
}


@dataclass(slots=True)
class ValidationContext:
    """The validation state of one subscription, of `defaults`, or of the rest of the config.

    `label` prefixes its messages. All contexts of one config share the `errors` and `warnings` lists.
    """

    label: str
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    valid_values: dict[str, Any] = field(default_factory=dict)
    """The keys that passed validation, with their unconverted values."""
    invalid_keys: set[str] = field(default_factory=set)
    """The dotted keys that failed validation. Constraints that involve them are skipped."""

    def create_sibling(self, label: str) -> ValidationContext:
        """Return an empty context that appends to the same `errors` and `warnings`."""
        return ValidationContext(label, self.errors, self.warnings)

    def validate(self, model: type[ConfigModel], data: Mapping[str, Any]) -> None:
        """Sort the keys of `data` into `valid_values` and `invalid_keys`, and record their errors."""
        self.valid_values = self._validate_block(model, data, prefix="")

    def add_error(self, key: str, message: str) -> None:
        self.errors.append(self._format_message(key, message))

    def reject_key(self, key: str, message: str) -> None:
        """Record an error, and add `key` to `invalid_keys`."""
        self.invalid_keys.add(key)
        self.add_error(key, message)

    def reject_unresolved(self, key: str, data: object) -> bool:
        """Reject `key` for each unset variable in `data`. Return whether there was any."""
        substitutions = list(find_unresolved(data))
        for substitution in substitutions:
            self.reject_key(
                key,
                f"the variable {substitution.name} is not set ({substitution.position}): "
                f"set it, or write ${{?{substitution.name}}} if it is optional",
            )
        return bool(substitutions)

    def has_value(self, key: str) -> bool:
        """Return whether the dotted `key` is in `valid_values`."""
        *block_keys, name = key.split(".")
        data = self.valid_values
        for block_key in block_keys:
            data = data.get(block_key, {})
        return name in data

    def has_invalid_key(self, *keys: str) -> bool:
        return not self.invalid_keys.isdisjoint(keys)

    def _format_message(self, key: str, message: str) -> str:
        return ": ".join(filter(None, (self.label, key, message)))

    def _validate_block(
        self, model: type[ConfigModel], data: Mapping[str, Any], prefix: str
    ) -> dict[str, Any]:
        valid_values = {}
        for key, value in data.items():
            dotted_key = prefix + key[:_MAX_DISPLAYED_KEY_LENGTH]
            field_info = get_fields(model).get(key)
            if field_info is None:
                self._report_unknown_key(model, key, dotted_key)
                self.reject_unresolved(dotted_key, value)
            elif isinstance(value, dict) and (nested_model := get_nested_model(field_info)):
                valid_values[key] = self._validate_block(nested_model, value, f"{dotted_key}.")
            elif not self.reject_unresolved(dotted_key, value) and not _is_unset(value):
                for message in _get_value_errors(model, key, value):
                    self.reject_key(dotted_key, message)
                if dotted_key not in self.invalid_keys:
                    valid_values[key] = value
        return valid_values

    def _report_unknown_key(self, model: type[ConfigModel], key: str, dotted_key: str) -> None:
        if warning := IGNORED_KEY_WARNINGS.get(key):
            self.warnings.append(self._format_message(dotted_key, warning))
        else:
            self.add_error(dotted_key, f"unknown key: {_suggest_key(model, key[:_MAX_DISPLAYED_KEY_LENGTH])}")


@cache
def get_fields(model: type[ConfigModel]) -> dict[str, FieldInfo]:
    """Return the fields of `model` that a config may set, by their config key."""
    return {
        field_info.alias or name.replace("_", "-"): field_info
        for name, field_info in model.model_fields.items()
        if not field_info.exclude
    }


def get_nested_model(field_info: FieldInfo) -> type[ConfigModel] | None:
    """Return the model of a field that is a block, or None for any other field."""
    for candidate in get_args(field_info.annotation) or (field_info.annotation,):
        if isinstance(candidate, type) and issubclass(candidate, ConfigModel):
            return candidate
    return None


def list_dotted_keys(model: type[ConfigModel], prefix: str = "") -> Iterator[str]:
    """Yield every key of `model` and of its nested models."""
    for key, field_info in get_fields(model).items():
        yield prefix + key
        if nested_model := get_nested_model(field_info):
            yield from list_dotted_keys(nested_model, f"{prefix}{key}.")


def _is_unset(value: object) -> bool:
    # An empty environment variable must not override a default.
    return value is None or (isinstance(value, str) and not value.strip())


@cache
def _get_type_adapter(model: type[ConfigModel], key: str) -> TypeAdapter[Any]:
    field_info = get_fields(model)[key]
    annotation: Any = field_info.annotation
    if field_info.metadata:
        annotation = Annotated[annotation, *field_info.metadata]
    return TypeAdapter(annotation)


def _get_value_errors(model: type[ConfigModel], key: str, value: object) -> list[str]:
    try:
        _get_type_adapter(model, key).validate_python(value)
    except ValidationError as error:
        return [_format_error(details) for details in error.errors()]
    except ExceptionGroup as group:  # One value with several errors.
        return [str(error) for error in group.exceptions]
    return []


def _format_error(details: ErrorDetails) -> str:
    """Return the message for a pydantic error. It never quotes the input, which may be a secret."""
    error_type, parameters = details["type"], details.get("ctx", {})
    if error_type == "value_error":
        return str(parameters["error"])
    if error_type == "model_type":
        return _ERROR_TEMPLATES["model_type"]
    if details["input"] is None:
        return "contains a null: remove it"
    if isinstance(details["input"], dict | list) and error_type != "tuple_type":
        return "must be a single value: write it without [ ] or { }"
    return _ERROR_TEMPLATES.get(error_type, "is not a valid value").format(**parameters).replace("'", "")


@cache
def _suggest_key(model: type[ConfigModel], key: str) -> str:
    valid_keys = [*get_fields(model), *(("defaults", "subscriptions") if model is ForwarderConfig else ())]
    # For a key that is valid, but in another block.
    locations_by_key = {
        dotted_key.rpartition(".")[2]: f"{dotted_key} {location}"
        for root_model, location in (
            (ForwarderConfig, "in forwarder"),
            (SubscriptionConfig, "in a subscription or in defaults"),
        )
        for dotted_key in list_dotted_keys(root_model)
    }
    normalized_key = key.lower().replace("_", "-")
    close_matches = get_close_matches(normalized_key, valid_keys, n=1)
    if normalized_key in locations_by_key and normalized_key not in valid_keys:
        return f"did you mean {' or '.join([*close_matches, locations_by_key[normalized_key]])}?"
    if close_matches:
        return f"did you mean {close_matches[0]}?"
    return f"remove it, or write one of {', '.join(valid_keys)}"
