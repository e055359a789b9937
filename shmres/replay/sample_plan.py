"""A sample's `window` and `out`, checked before anything is drawn."""

import operator
from collections.abc import Mapping, Set
from typing import Any

from shmres.errors import InvalidArgumentError
from shmres.values.convert import Array
from shmres.values.schema import Schema
from shmres.values.value_type import ValueType

Window = tuple[int, int] | Mapping[Any, tuple[int, int]]

MAX_OFFSET = 2**20


class SamplePlan:
    windows: list[range | None]
    """By field: the offsets from the drawn step."""
    masked: list[range]
    """The windows that get a mask."""
    outs: list[Array | None]
    has_neighbours: bool
    """Whether any window reaches beyond the drawn step."""

    def __init__(self, schema: Schema, count: int, window: Window | None, out: Any) -> None:
        self._masked_fields = None
        if window is None:
            self.windows, self.masked = [None] * len(schema.keys), []
        elif isinstance(window, Mapping):
            by_field = _by_field(schema, window)
            self.windows = [by_field.get(key) for key in schema.keys]
            self.masked, self._masked_fields = list(by_field.values()), list(by_field)
        else:
            self.masked = [_offsets(schema.label, "window", window)]
            self.windows = [self.masked[0]] * len(schema.keys)
        self.has_neighbours = any(offsets != range(1) for offsets in self.masked)
        if out is None:
            self.outs = [None] * len(schema.keys)
        else:
            parts = zip(schema.components, self.windows, schema.split(out, "out"), strict=True)
            self.outs = [_rows_of(array, field, offsets, count) for field, offsets, array in parts]

    def arrange(self, masks: list[Array]) -> Any:
        """The masks, in the structure of the window."""
        if self._masked_fields is not None:
            return dict(zip(self._masked_fields, masks, strict=True))
        return masks[0] if masks else None


def _by_field(schema: Schema, window: Mapping[Any, Any]) -> dict[Any, range]:
    for key in window:
        if key not in schema.keys:
            raise InvalidArgumentError(
                f"window has the field {key!r}, but the fields are {list(schema.keys)} "
                f"[{schema.label}]"
            )
    return {key: _offsets(schema.label, f"window[{key!r}]", pair) for key, pair in window.items()}


def _offsets(label: str, name: str, pair: Any) -> range:
    try:
        first, last = map(operator.index, pair)
        # A range or a set of two would unpack, but does not mean what a pair does.
        if -MAX_OFFSET <= first <= last <= MAX_OFFSET and not isinstance(pair, range | Set):
            return range(first, last + 1)
    except (TypeError, ValueError):
        pass
    raise InvalidArgumentError(
        f"{name} must be two integers in order, such as (-3, 1), each within {MAX_OFFSET:,} of 0, "
        f"not {pair!r} [{label}]"
    )


def _rows_of(out: Any, field: ValueType, offsets: range | None, count: int) -> Array | None:
    if out is None:
        return None
    axis = () if offsets is None else (len(offsets),)
    array = field.checked_out(out, (None, *axis, *(field.shape or ())))
    if len(array) < count:
        raise field.refusal(f"out has {len(array):,} rows, too few for a batch of {count:,}")
    return array if len(array) == count else array[:count]
