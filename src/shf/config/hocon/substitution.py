"""Resolves a syntax tree to plain data, by HOCON's rules for duplicate keys, `+=` and `${...}`.

The data consists of dicts, lists, strings and None, with an `Unresolved` wherever a variable is not set.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from shf.config.hocon.syntax import (
    MAX_DEPTH,
    MAX_DEPTH_MESSAGE,
    Array,
    Member,
    Object,
    Position,
    Scalar,
    SubstitutedText,
    Substitution,
    UnquotedText,
    Value,
    get_template_source,
)
from shf.templates.syntax import escape_text, is_template

# Substitutions that each repeat the previous one grow exponentially, so their total size is limited.
_MAX_EXPANSION_BYTES = 16 * 1024 * 1024
_VALUE_OVERHEAD_BYTES = 32
_MIXED_TYPES_MESSAGE = "cannot concatenate values of different types: is a comma or a new line missing?"
_ABSENT = sentinel("_ABSENT")


@dataclass(frozen=True, slots=True)
class Unresolved:
    """A value that depends on variables that are not set. Validation reports it under its key."""

    substitutions: tuple[Substitution, ...]


def find_unresolved(data: object) -> Iterator[Substitution]:
    """Yield every required substitution in `data` whose variable is not set."""
    if isinstance(data, Unresolved):
        yield from data.substitutions
    elif isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from find_unresolved(item)


@dataclass(frozen=True, slots=True)
class _Assignment:
    """An assignment of anything but a literal block to a key."""

    value: Value
    is_append: bool = False
    must_be_block: bool = False


@dataclass(frozen=True, slots=True)
class _Resolved:
    """Data that needs no further evaluation, such as a member of a substituted block."""

    data: Any


# The assignments to one key, oldest first. A dict is a literal block, which maps its keys to their layers.
type _Layers = list[_Assignment | _Resolved | dict[str, _Layers]]


@dataclass(slots=True)
class _Node:
    """The resolution state of one key. Its layers are evaluated lazily, and at most once."""

    layers: _Layers
    depth: int
    children: dict[str, _Node] = field(default_factory=dict)
    layer_cache: dict[int, Any] = field(default_factory=dict)
    # While a layer is being evaluated, a self-referential substitution sees only the layers before it.
    previous: _Node | None = None
    is_merging: bool = False
    result: _Resolved | None = None

    def slice_before(self, index: int) -> _Node:
        """Return a node with only the layers before `index`."""
        return _Node(self.layers[:index], self.depth, layer_cache=self.layer_cache)


def _assign_value(layers: _Layers, path: tuple[str, ...], value: Value, is_append: bool = False) -> None:
    if path:
        _assign_value(_ensure_top_block(layers).setdefault(path[0], []), path[1:], value, is_append)
    elif is_append or not any(isinstance(part, Object) for part in value.parts):
        layers.append(_Assignment(value, is_append))
    else:
        # `${base} { ... }` is two layers, so that the block can refer to its own keys.
        for part in value.parts:
            if isinstance(part, Object):
                _assign_members(layers, part)
            else:
                layers.append(_Assignment(Value([part], value.position), must_be_block=True))


def _assign_members(layers: _Layers, block: Object) -> None:
    _ensure_top_block(layers)
    for member in block.members:
        assert isinstance(member, Member)
        _assign_value(layers, member.path, member.value, member.is_append)


def _ensure_top_block(layers: _Layers) -> dict[str, _Layers]:
    """Return the last layer if it is a literal block. Otherwise append an empty block and return it."""
    if layers and isinstance(layers[-1], dict):
        return layers[-1]
    block: dict[str, _Layers] = {}
    layers.append(block)
    return block


class Resolver:
    """Resolves one document. A substitution names a key of the document, or else an environment variable."""

    def __init__(self, document: Object, get_variable: Callable[[str], str | None]) -> None:
        self.referenced_root_keys: set[str] = set()
        self._get_variable = get_variable
        self._expansion_bytes = 0
        self._root = _Node([], depth=0)
        _assign_members(self._root.layers, document)

    def resolve(self) -> dict[str, Any]:
        data: dict[str, Any] = self._resolve_node(self._root)
        return data

    def _resolve_node(self, node: _Node) -> Any:
        if node.result is None:
            node.is_merging = True
            node.result = _Resolved(self._merge_layers(node))
            node.is_merging = False
        return node.result.data

    def _merge_layers(self, node: _Node) -> Any:
        blocks, base_value = self._split_layers(node)
        if not blocks or isinstance(base_value, Unresolved):
            return base_value
        names = dict.fromkeys(name for block in blocks for name in block)
        values = {name: self._resolve_node(self._get_child(node, name)) for name in names}
        return {name: value for name, value in values.items() if value is not _ABSENT}

    def _split_layers(self, node: _Node) -> tuple[list[Mapping[str, _Layers]], Any]:
        """Return the trailing block layers of `node`, oldest first, and the last other value before them."""
        blocks: list[Mapping[str, _Layers]] = []
        for index in reversed(range(len(node.layers))):
            layer = node.layers[index]
            if isinstance(layer, dict):
                blocks.append(layer)
            elif isinstance(data := self._evaluate_layer(node, index), dict):
                blocks.append({name: [_Resolved(value)] for name, value in data.items()})
            elif data is not _ABSENT:
                return blocks[::-1], data
        return blocks[::-1], _ABSENT

    def _get_child(self, node: _Node, name: str) -> _Node:
        if not node.children:
            blocks, _ = self._split_layers(node)
            for block in blocks:
                for child_name, layers in block.items():
                    node.children.setdefault(child_name, _Node([], node.depth + 1)).layers.extend(layers)
        return node.children.get(name) or _Node([], node.depth + 1)

    def _evaluate_layer(self, node: _Node, index: int) -> Any:
        layer = node.layers[index]
        if isinstance(layer, _Resolved):
            return layer.data
        assert isinstance(layer, _Assignment)
        if index not in node.layer_cache:
            node.previous = node.slice_before(index)
            if layer.is_append:
                data = self._evaluate_appends(node, index)
            else:
                data = self._concatenate_parts(layer.value, node.depth)
            node.previous = None
            if layer.must_be_block and not (data is _ABSENT or isinstance(data, dict | Unresolved)):
                raise layer.value.position.create_error(_MIXED_TYPES_MESSAGE)
            node.layer_cache[index] = data
        return node.layer_cache[index]

    def _evaluate_appends(self, node: _Node, index: int) -> Any:
        """Return the list after the consecutive `+=` layers that end at `index`.

        This is a loop, not a recursion, because a config may have one `+=` for each subscription.
        """
        items: list[Value] = []
        while index >= 0 and isinstance(layer := node.layers[index], _Assignment) and layer.is_append:
            items.append(layer.value)
            index -= 1
        base_value = self._resolve_node(node.slice_before(index + 1))
        if isinstance(base_value, Unresolved):
            return base_value
        if base_value is not _ABSENT and not isinstance(base_value, list):
            raise items[-1].position.create_error("+= appends to a list, but this key is not a list: write =")
        return ([] if base_value is _ABSENT else base_value) + self._resolve_items(items[::-1], node.depth)

    def _resolve_items(self, items: list[Value], depth: int) -> list[Any]:
        values = []
        for item in items:
            node = _Node([], depth + 1)
            _assign_value(node.layers, (), item)
            values.append(self._resolve_node(node))
        return [value for value in values if value is not _ABSENT]

    def _concatenate_parts(self, value: Value, depth: int) -> Any:
        match value.parts:
            case [Scalar(text="null", is_quoted=False)]:
                return None
            case [Scalar(text=text, is_quoted=False)]:
                return UnquotedText(text)
        parts = [self._resolve_part(part, depth) for part in value.parts]
        present = [part for part in parts if part is not _ABSENT]
        if any(isinstance(part, Unresolved) for part in present):
            return Unresolved(tuple(dict.fromkeys(find_unresolved(present))))
        if len(present) <= 1 and (len(parts) == 1 or not any(isinstance(part, str) for part in present)):
            return present[0] if present else _ABSENT
        if all(isinstance(part, list) for part in present):
            return [*part for part in present]
        if all(isinstance(part, dict) for part in present):
            return self._resolve_node(_Node([_Resolved(part) for part in present], depth))
        if any(isinstance(part, dict | list) for part in present):
            raise value.position.create_error(_MIXED_TYPES_MESSAGE)
        spaces = [getattr(part, "trailing_space", "") for part in value.parts[:-1]] + [""]
        texts = [
            *(part if isinstance(part, str) else "", space) for part, space in zip(parts, spaces, strict=True)
        ]
        if any(isinstance(text, SubstitutedText) for text in texts):
            return SubstitutedText.create("".join(texts), "".join(map(get_template_source, texts)))
        return "".join(texts)

    def _resolve_part(self, part: Scalar | Substitution | Array | Object, depth: int) -> Any:
        if isinstance(part, Scalar):
            return part.text
        if isinstance(part, Array):
            return self._resolve_items(part.items, depth)
        assert isinstance(part, Substitution)
        try:
            data = self._resolve_substitution(part)
        except RecursionError:
            raise part.position.create_error(
                "the chain of substitutions is too long: refer to the final key directly"
            ) from None
        self._check_expansion_limits(data, depth, part.position)
        return data

    def _resolve_substitution(self, substitution: Substitution) -> Any:
        name, position = substitution.name, substitution.position
        self.referenced_root_keys.add(substitution.path[0])
        node = self._root
        for segment in substitution.path:
            node = self._get_child(node, segment)
            while node.previous:
                node = node.previous
        if node.is_merging:
            raise position.create_error(
                f"circular substitution: ${{{name}}} contains this value, so refer to a key inside it"
            )
        data = self._resolve_node(node)
        if data is _ABSENT:
            data = _ABSENT if (text := self._get_variable(name)) is None else text
            if isinstance(data, str) and any("\ud800" <= char <= "\udfff" for char in data):
                raise position.create_error(f"the variable {name} is not UTF-8 text: encode it as UTF-8")
            if text and is_template(text):
                data = SubstitutedText.create(text, escape_text(text))
        return Unresolved((substitution,)) if data is _ABSENT and not substitution.is_optional else data

    def _check_expansion_limits(self, data: object, depth: int, position: Position) -> None:
        """Add the size of `data` to the total. Raises ConfigError beyond the size or depth limit."""
        self._expansion_bytes += _VALUE_OVERHEAD_BYTES + (len(data) if isinstance(data, str) else 0)
        if self._expansion_bytes > _MAX_EXPANSION_BYTES:
            raise position.create_error("substitutions expand to over 16 MiB: move shared keys to defaults")
        if isinstance(data, dict | list):
            if depth > MAX_DEPTH:
                raise position.create_error(MAX_DEPTH_MESSAGE)
            for item in data.values() if isinstance(data, dict) else data:
                self._check_expansion_limits(item, depth + 1, position)
