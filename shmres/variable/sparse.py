"""A variable's calls on rows, and its mode."""

import math
from typing import Any

import numpy as np

from shmres._core.elements.results import empty
from shmres.errors import InvalidArgumentError
from shmres.store import arguments
from shmres.store.arguments import MAX_BYTES
from shmres.values.convert import Array, convert
from shmres.values.value_type import ValueType
from shmres.variable.dense import DenseCalls
from shmres.variable.layout import Layout
from shmres.wording import counted

_INDEX = np.dtype(np.int64)


class SparseCalls(DenseCalls):
    @property
    def copy_on_read(self) -> bool:
        """The mode. Any sparse call switches it on."""
        return self._core.copy_on_read()

    def disable_copy_on_read(self, *, timeout: float | None = None) -> None:
        """Make `read()` a zero-copy view again, until the next sparse call."""
        self._attempt(
            lambda layout, due: self._core.disable_copy_on_read(layout.hash, due), timeout
        )

    def gather(self, indices: Any, *, timeout: float | None = None) -> Array:
        """A copy of the rows at `indices`, of shape `indices.shape + shape[1:]`."""

        def gather(layout: Layout, deadline: int) -> Array | None:
            kind, rows, row_shape = _select(layout, indices)
            out = empty(rows.shape + row_shape, kind.dtype)
            size = kind.dtype.itemsize * math.prod(row_shape)
            version = self._core.gather(layout.hash, layout.offsets[0], size, rows, out, deadline)
            return None if version is None else out

        return self._attempt(gather, timeout)

    def scatter_update(self, indices: Any, updates: Any, *, timeout: float | None = None) -> int:
        """Replace rows. Of repeated indices the last wins."""
        return self._scatter(None, indices, updates, timeout)

    def scatter_add(self, indices: Any, updates: Any, *, timeout: float | None = None) -> int:
        """Add to rows. Integers wrap."""
        return self._scatter("add", indices, updates, timeout)

    def scatter_sub(self, indices: Any, updates: Any, *, timeout: float | None = None) -> int:
        """Subtract from rows."""
        return self._scatter("sub", indices, updates, timeout)

    def scatter_mul(self, indices: Any, updates: Any, *, timeout: float | None = None) -> int:
        """Multiply rows."""
        return self._scatter("mul", indices, updates, timeout)

    def scatter_div(self, indices: Any, updates: Any, *, timeout: float | None = None) -> int:
        """Divide rows. Integers truncate toward zero, and any zero in `updates` is refused."""
        return self._scatter("div", indices, updates, timeout)

    def scatter_min(self, indices: Any, updates: Any, *, timeout: float | None = None) -> int:
        """Keep the smaller of each pair. NaN wins."""
        return self._scatter("min", indices, updates, timeout)

    def scatter_max(self, indices: Any, updates: Any, *, timeout: float | None = None) -> int:
        """Keep the larger of each pair. NaN wins."""
        return self._scatter("max", indices, updates, timeout)

    def unlocked_view(self, *, timeout: float | None = None) -> Array:
        """The live array, writable and without any lock, for Hogwild.

        Writes through it make no new version, may lose updates, and may be seen half done. While
        one lives in any process, the variable's own writes go in place too, so a killed writer may
        leave one half done, and neither the shape nor the mode can change.
        """

        def open_view(layout: Layout, deadline: int) -> Array | None:
            _require_one_array(layout)
            pin = self._core.open_view(layout.hash, deadline)
            return None if pin is None else layout.views(pin)[0]

        return self._attempt(open_view, timeout)

    def _scatter(self, name: str | None, indices: Any, updates: Any, timeout: float | None) -> int:
        def scatter(layout: Layout, deadline: int) -> int | None:
            kind, rows, row_shape = _select(layout, indices)
            operation = layout.operations(name)[0] if name else None
            values = kind.cast(updates)
            if self._core.may_be_viewed():  # They may be rows of that view, about to change.
                values = values.copy()
            if name == "div" and (values == 0).any():
                raise kind.refusal("scatter_div's updates hold a zero")
            if one_for_all := values.ndim == 0:
                values = np.full(row_shape, values)
            elif values.shape != rows.shape + row_shape and (rows.size or values.shape != (0,)):
                raise kind.refusal(
                    f"updates must be a scalar or have shape {rows.shape + row_shape}, not "
                    f"{values.shape}"
                )
            size = kind.dtype.itemsize * math.prod(row_shape)
            arguments.integer(self._label, "the bytes to update", rows.size * size, 0, MAX_BYTES)
            return self._core.scatter(
                layout.hash, layout.offsets[0], size, rows, values, one_for_all, operation, deadline
            )

        return self._attempt(scatter, timeout)


def _require_one_array(layout: Layout) -> None:
    if layout.is_dict:
        raise InvalidArgumentError(
            f"{layout.label} holds a dict, and this call is for one array; give that array a "
            f"variable of its own"
        )


def _select(layout: Layout, indices: Any) -> tuple[ValueType, Array, tuple[int, ...]]:
    """The array's type, checked indices, and the shape of a row."""
    _require_one_array(layout)
    kind, shape = layout.types[0], layout.shapes[0]
    if not shape:
        raise kind.refusal("it is a scalar, so it has no rows; use read() or assign()")
    try:
        # A copy, so that no other thread can change them once they are checked.
        rows = convert(indices, _INDEX).copy()
    except MemoryError as error:
        raise kind.out_of_memory("this array of indices", error) from None
    except ValueError as error:
        raise kind.refusal(f"indices: {error}") from None
    if rows.size and np.asarray(indices).dtype.kind == "b":
        raise kind.refusal("indices must be integers, not a mask; use numpy.flatnonzero")
    if rows.size and rows.view(np.uint64).max() >= shape[0]:
        wrong = rows[(rows < 0) | (rows >= shape[0])][0]
        raise kind.refusal(
            f"index {wrong} is outside its {counted(shape[0], 'row')}, counting from 0"
        )
    return kind, rows, shape[1:]
