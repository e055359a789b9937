"""What a queue's elements consist of, and the checks on values that the core does not recognise."""

from collections.abc import KeysView, Mapping, Sequence
from typing import Any

import numpy as np

from shmres._core.elements.layout import COMPONENT_LIMIT
from shmres.errors import InvalidArgumentError
from shmres.store import arguments
from shmres.store.spec import Settings
from shmres.values.any_value import AnyValue
from shmres.values.value_type import ValueType, declare_type
from shmres.wording import counted


class _Object(ValueType):
    way_out = (
        "leave out dtypes for a queue of any value that pickles, since a class such as dict "
        "there means object"
    )


class Schema:
    def __init__(self, label: str, attributes: Settings, untyped: AnyValue | None = None) -> None:
        """`untyped` is the one component if there are no dtypes. It is needed to store values."""
        self.label = label
        self.names: tuple[str, ...] | None = attributes["names"]
        self.is_typed = attributes["dtypes"] is not None
        self.keys = self.names or range(len(attributes["dtypes"]) if self.is_typed else 1)
        self.components: list[ValueType] = [untyped or AnyValue(label)]
        if self.is_typed:
            types = zip(self.keys, attributes["dtypes"], attributes["shapes"], strict=True)
            self.components = [
                (_Object if type_name == "object" else ValueType)(
                    _component_label(label, key), type_name, shape
                )
                for key, type_name, shape in types
            ]
        self.is_fixed = all(component.fixed_bytes is not None for component in self.components)
        self.fixed_bytes = sum(component.fixed_bytes or 0 for component in self.components)
        self.has_ragged = any(component.is_ragged for component in self.components)

    def split(self, element: Any, what: str = "an element") -> tuple[Any, ...]:
        """The values of anything that has the structure of an element, by component."""
        got = type(element).__name__
        if self.names is not None:
            if isinstance(element, Mapping):
                if set(element) == set(self.names):
                    return tuple(element[name] for name in self.names)
                got = f"keys {list(element)}"
            wanted = f"a dict with keys {list(self.names)}"
        elif len(self.components) == 1:
            return (element,)
        else:
            if isinstance(element, tuple | list):
                if len(element) == len(self.components):
                    return tuple(element)
                got = f"{len(element)}"
            wanted = f"a tuple of {len(self.components)} components"
        raise InvalidArgumentError(f"{what} must be {wanted}, got {got} [{self.label}]")

    def unequal_lengths(self, index: int, expected: int, found: int) -> InvalidArgumentError:
        return self.components[index].refusal(
            f"the batch has {counted(found, 'row')} here, "
            f"but {expected:,} in component {self.keys[0]!r}"
        )


def declare(label: str, declared_dtypes: Any, shapes: Any, names: Any) -> Settings:
    """A constructor's `dtypes`, `shapes` and `names`, in the one form that the spec holds."""
    if declared_dtypes is None:
        for argument, given in {"shapes": shapes, "names": names}.items():
            if given is not None:
                raise needs_dtypes(label, argument)
        return {"dtypes": None, "shapes": None, "names": None}
    if isinstance(names, str):
        names = [names]
    if names is None:
        names = next((list(d) for d in (declared_dtypes, shapes) if isinstance(d, Mapping)), None)
    if names is not None and not (
        isinstance(names, Sequence | KeysView)
        and all(isinstance(name, str) for name in names)
        and len(set(names)) == len(names)
    ):
        raise InvalidArgumentError(
            f"names must be a list of different strings, not {names!r} [{label}]"
        )

    if not isinstance(declared_dtypes, list | tuple | Mapping):
        declared_dtypes = [declared_dtypes]
        if not (shapes is None or isinstance(shapes, Mapping) or _holds_one_shape(shapes)):
            shapes = [shapes]
    count = arguments.integer(
        label, "the number of dtypes", len(declared_dtypes), 1, COMPONENT_LIMIT
    )
    if names is not None and len(names) != count:
        raise InvalidArgumentError(
            f"got {counted(count, 'dtype')} but {counted(len(names), 'name')} [{label}]"
        )
    keys = range(count) if names is None else list(names)
    pairs = [
        declare_type(_component_label(label, key), dtype, shape)
        for key, dtype, shape in zip(
            keys,
            _by_component(label, "dtypes", declared_dtypes, keys),
            _by_component(label, "shapes", [None] * count if shapes is None else shapes, keys),
            strict=True,
        )
    ]
    return {
        "dtypes": tuple(type_name for type_name, _ in pairs),
        "shapes": tuple(shape for _, shape in pairs),
        "names": None if names is None else tuple(names),
    }


def needs_dtypes(label: str, argument: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{argument}= needs dtypes=, and without them {label} holds any Python value; give dtypes, "
        f"or leave {argument} out"
    )


def _holds_one_shape(shapes: Any) -> bool:
    return isinstance(shapes, list | tuple) and len(shapes) == 1 and np.ndim(shapes[0]) == 1


def _by_component(label: str, argument: str, given: Any, keys: Sequence[Any]) -> Sequence[Any]:
    if isinstance(given, Mapping):
        if set(given) == set(keys):
            return [given[key] for key in keys]
    elif isinstance(given, list | tuple) and len(given) == len(keys):
        return given
    raise InvalidArgumentError(
        f"{argument} must have one entry for each of the components {list(keys)}, "
        f"not {given!r} [{label}]"
    )


def _component_label(label: str, key: str | int) -> str:
    return f"{label}, component {key!r}"
