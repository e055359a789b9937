"""What a variable's `dtype` and `shape` arguments allow its values to be."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from shmres.errors import InvalidArgumentError, OutOfMemoryError
from shmres.store import arguments
from shmres.store.spec import Settings
from shmres.values import dtypes
from shmres.values.convert import Array, check_not_a_table, from_tensor
from shmres.values.value_type import ValueType
from shmres.variable.layout import Entry, Layout, part_label


def declare(label: str, dtype: Any, shape: Any) -> Settings:
    """Each is None, one for every array, or a dict by key."""

    def each(given: Any, check: Any) -> Any:
        if isinstance(given, Mapping):
            return {key: check(part_label(label, key), given[key]) for key in _keys(label, given)}
        return None if given is None else check(label, given)

    return {"dtype": each(dtype, _array_type), "shape": each(shape, arguments.shape)}


def conform(
    label: str, declared: Settings, layout: Layout | None, value: Any, resize: Collection[str] = ()
) -> tuple[Layout, list[Array]]:
    """A new value's arrays and layout, which is `layout` itself unless a shape has changed."""
    if layout is None:
        types, parts = _first_types(label, declared, value)
    else:
        types, parts = dict(zip(layout.keys, layout.types, strict=True)), layout.split(value)
    arrays = [kind.cast(part) for kind, part in zip(types.values(), parts, strict=True)]
    if layout is not None and [array.shape for array in arrays] == layout.shapes:
        return layout, arrays
    entries: list[Entry] = []
    for (key, kind), array in zip(types.items(), arrays, strict=True):
        allowed = declared_for(declared["shape"], key)
        if allowed is None and key not in resize:
            allowed = kind.shape
        if not arguments.fits(array.shape, allowed):
            raise kind.refusal(
                f"expected shape {allowed}, got shape {array.shape}; a dimension may change only "
                f"if shape= declares it None"
            )
        entries.append((key, kind.type_name, array.shape))
    return Layout(label, entries), arrays


def keys_to_resize(label: str, resize: Any) -> set[str]:
    if isinstance(resize, Iterable) and not isinstance(resize, str):
        keys = list(resize)
        if all(isinstance(key, str) for key in keys):
            return set(keys)
    raise InvalidArgumentError(
        f"resize must be a list of a dict's keys, not {resize!r}; to let a single array change "
        f"shape, declare its dimensions None in shape= [{label}]"
    )


def saved_layout(label: str, entries: Sequence[Entry]) -> Layout:
    """The layout of a saved value, checked as a declaration would be."""
    checked: list[Entry] = [
        (
            key,
            _array_type(label, type_name),
            tuple(arguments.integer(label, "a size", n) for n in shape),
        )
        for key, type_name, shape in entries
    ]
    keys = [key for key, _, _ in checked]
    if keys != [None] and _keys(label, dict.fromkeys(keys)) != keys:
        raise ValueError("two arrays have the same key")
    return Layout(label, checked)


def check_agreement(declared: Settings, layout: Layout) -> None:
    """Refuse an attacher whose arguments do not describe the live value."""
    for argument, given in declared.items():
        if isinstance(given, Mapping) and not given.keys() <= set(layout.keys):
            raise InvalidArgumentError(
                f"{argument}= has keys {list(given)}, but the live variable has "
                f"{layout.keys if layout.is_dict else 'one array'} [{layout.label}]"
            )
    for (key, type_name, shape), kind in zip(layout.entries, layout.types, strict=True):
        dtype, dims = (declared_for(declared[argument], key) for argument in ("dtype", "shape"))
        if dtype not in (None, type_name) or not arguments.fits(shape, dims):
            raise kind.refusal(
                f"the live variable has dtype {type_name} and shape {shape}, not "
                f"{dtype or type_name} and {shape if dims is None else dims}; give the same "
                f'arguments, use another name, or pass if_exists="replace"'
            )


def declared_for(given: Any, key: str | None) -> Any:
    return given.get(key) if isinstance(given, Mapping) else given


def _first_types(
    label: str, declared: Settings, value: Any
) -> tuple[dict[str | None, ValueType], list[Any]]:
    keys: list[Any] = _keys(label, value) if isinstance(value, Mapping) else [None]
    parts = list(value.values()) if isinstance(value, Mapping) else [value]
    for argument, given in declared.items():
        if isinstance(given, Mapping) and (unknown := given.keys() - set(keys)):
            raise InvalidArgumentError(
                f"{argument}= has keys that the value lacks: {sorted(unknown)} [{label}]"
            )
    types = {}
    for key, part in zip(keys, parts, strict=True):
        place = part_label(label, key)
        type_name = declared_for(declared["dtype"], key) or _array_type(place, _dtype(place, part))
        types[key] = ValueType(place, type_name, None)
    return types, parts


def _dtype(label: str, value: Any) -> Any:
    try:
        check_not_a_table(value)
        return np.asarray(from_tensor(value)).dtype
    except MemoryError:
        raise OutOfMemoryError(f"out of memory: the value for {label} is too large") from None
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"the value is not an array: {error} [{label}]") from None


def _array_type(label: str, dtype: Any) -> str:
    type_name = dtypes.type_name(label, dtype)
    if type_name in dtypes.BLOB_TYPES:
        raise InvalidArgumentError(
            "a variable holds an array of a fixed-size dtype, or a flat dict of them, "
            f"not {type_name} values; a SharedObject holds any value, nested dicts included "
            f"[{label}]"
        )
    return type_name


def _keys(label: str, mapping: Mapping[Any, Any]) -> list[str]:
    if wrong := [key for key in mapping if not isinstance(key, str)]:
        raise InvalidArgumentError(
            f"a dict's keys must be strings, not {wrong[0]!r}; a SharedObject holds any dict "
            f"[{label}]"
        )
    return list(mapping)
