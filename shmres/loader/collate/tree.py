"""Nested tuples, lists and dicts: taking them apart, and building them again from plain data."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

Path = tuple[Any, ...]


class Node(NamedTuple):
    """A container. A leaf is None."""

    kind: str  # "mapping", "namedtuple", "tuple" or "list"
    class_name: str
    keys: tuple[Any, ...]  # indexes, for a tuple or a list
    children: tuple["Node | None", ...]


def flatten(
    value: Any, is_leaf: Callable[[Path, Any], bool] = lambda *_: False, path: Path = ()
) -> tuple[Node | None, dict[Path, Any]]:
    """The containers of a value, and its leaves in order."""
    if not isinstance(value, Mapping | tuple | list) or is_leaf(path, value):
        return None, {path: value}
    if isinstance(value, Mapping):
        kind, keys, parts = "mapping", tuple(value), list(value.values())
    elif hasattr(value, "_fields"):
        kind, keys, parts = "namedtuple", value._fields, list(value)
    else:
        kind, parts = "tuple" if isinstance(value, tuple) else "list", list(value)
        keys = tuple(range(len(parts)))
    children, leaves = [], {}
    for key, part in zip(keys, parts, strict=True):
        child, child_leaves = flatten(part, is_leaf, (*path, key))
        children.append(child)
        leaves.update(child_leaves)
    return Node(kind, _name(type(value)), keys, tuple(children)), leaves


def build(node: Node | None, leaves: Iterator[Any]) -> Any:
    if node is None:
        return next(leaves)
    return container(node, [build(child, leaves) for child in node.children])


def container(node: Node, parts: list[Any]) -> Any:
    if node.kind == "namedtuple":
        return _namedtuple(node.class_name, node.keys)._make(parts)
    if node.kind != "mapping":
        return tuple(parts) if node.kind == "tuple" else parts
    items = dict(zip(node.keys, parts, strict=True))
    if node.class_name != "builtins.dict" and (
        cls := _known_class(node.class_name, (dict, Mapping))
    ):
        with contextlib.suppress(TypeError):  # Some, like defaultdict, need more than their items.
            if list(mapping := cls(items)) == list(items):
                return mapping
    return items


def node_from_plain(plain: Any) -> Node | None:
    if plain is None or isinstance(plain, Node):
        return plain
    kind, class_name, keys, children = plain
    return Node(kind, class_name, frozen(keys), tuple(map(node_from_plain, children)))


def frozen(plain: Any) -> Any:
    """With the tuples back that msgpack turned into lists."""
    return tuple(map(frozen, plain)) if isinstance(plain, list) else plain


def _name(cls: type) -> str:
    return f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__qualname__}"


@functools.cache
def _known_class(name: str, bases: tuple[type, ...]) -> Any:
    """A subclass that this process already has: nothing is imported on another's word."""
    pending = list(bases)
    while pending:
        cls = pending.pop()
        if _name(cls) == name:
            return cls
        pending += type.__subclasses__(cls)
    return None


@functools.cache
def _namedtuple(name: str, fields: tuple[str, ...]) -> Any:
    cls = _known_class(name, (tuple,))
    if getattr(cls, "_fields", None) == fields:
        return cls
    return collections.namedtuple(name.rpartition(".")[2], fields, rename=True)
