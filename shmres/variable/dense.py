"""A variable's calls on its whole value."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np

from shmres._core.base.waiting import deadline_after
from shmres._core.elements.results import empty
from shmres.errors import FailedPreconditionError, NotFoundError
from shmres.values.convert import Array
from shmres.values.dtypes import numpy_dtype
from shmres.variable.declaration import conform, keys_to_resize
from shmres.variable.layout import LENGTH_BYTES, Layout
from shmres.variable.versioned import SMALL_VALUE, Snapshot, Versioned

Result = TypeVar("Result")
_LONGEST_LAYOUT = 2**30  # so that a damaged length is reported, not allocated
_BYTE = np.dtype(np.uint8)


class DenseCalls(Versioned):
    _last_layout: Layout | None = None

    @property
    def shape(self) -> Any:
        """The value's shape now, or a dict of them by key. Without a value, what was declared."""
        if layout := self._layout(deadline_after(None, self._label)):
            return layout.join(layout.shapes)
        return _each(tuple, self._spec.attributes["shape"])

    @property
    def ndim(self) -> Any:
        """The length of `shape`, or a dict of them by key."""
        return _each(len, self.shape)

    @property
    def dtype(self) -> Any:
        """The value's numpy dtype, or a dict of them by key. Without a value, what was declared."""
        if layout := self._layout(deadline_after(None, self._label)):
            return layout.join([kind.dtype for kind in layout.types])
        return _each(numpy_dtype, self._spec.attributes["dtype"])

    def __bool__(self) -> bool:
        """A scalar bool variable has its value's truth. Any other is true."""
        try:
            layout = self._layout(deadline_after(None, self._label))
        except (
            FailedPreconditionError,
            NotFoundError,
        ):  # It is gone, which matters only to a flag.
            layout = self._last_layout
        return bool(self.read()) if layout and layout.entries == ((None, "bool", ()),) else True

    def is_initialized(self) -> bool:
        """Whether it has a value yet."""
        return self.version > 0

    def read(self, out: Any = None, *, timeout: float | None = None) -> Any:
        """The value, as read-only arrays that never change, or copied into the arrays of `out`.

        In copy-on-write mode only a small value is copied. A larger one pins its buffer for as long
        as it, or any view of it, lives.
        """
        if out is None:
            return self.snapshot(timeout=timeout).value

        def fill(layout: Layout, deadline: int) -> object:
            parts = zip(layout.types, layout.split(out, "out"), layout.shapes, strict=True)
            arrays = [kind.checked_out(array, shape) for kind, array, shape in parts]
            if (pin := self._core.pin(deadline)) is None:
                return self._core.copy_out(layout.hash, layout.offsets, arrays, deadline)
            if pin.layout != layout.hash:
                return None
            for array, view in zip(arrays, layout.views(pin), strict=True):
                np.copyto(array, view)
            return pin

        self._attempt(fill, timeout)
        return out

    def snapshot(self, *, timeout: float | None = None) -> Snapshot:
        """What `read()` gives, with its version."""
        if (pin := self._core.pin(deadline_after(timeout, self._label))) is None:
            return self._attempt(self._copy, timeout)
        layout = self._last_layout
        if layout is None or layout.hash != pin.layout:
            layout = self._last_layout = Layout.parse(self._label, pin, pin.layout)
        if layout.size <= SMALL_VALUE:
            return Snapshot(layout.join(layout.views(bytes(pin))), pin.version)
        view = pin.private()
        arrays = layout.views_and_tiny_copies(view) if layout.is_dict else layout.views(view)
        return Snapshot(layout.join(arrays), pin.version)

    def assign(
        self, value: Any, *, resize: Collection[str] = (), timeout: float | None = None
    ) -> int:
        """Replace the value, and return the new version.

        `resize` lists keys of a dict whose arrays may take any shape that `shape=` does not forbid.
        """
        if type(resize) is not tuple or resize:
            resize = keys_to_resize(self._label, resize)
        deadline = deadline_after(timeout, self._label)
        while (version := self._assign(self._layout(deadline), value, resize, deadline)) is None:
            pass
        return version

    def assign_add(self, delta: Any, *, timeout: float | None = None) -> int:
        """Add a value of exactly the same shape, and return the new version."""
        return self._combine("add", delta, timeout)

    def assign_sub(self, delta: Any, *, timeout: float | None = None) -> int:
        """Subtract a value of exactly the same shape, and return the new version."""
        return self._combine("sub", delta, timeout)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        value = self.read()
        if isinstance(value, dict):
            raise TypeError(f"{self._label} holds a dict of arrays; use read()")
        return np.array(value, dtype, copy=copy)

    def _is_slow_to_read(self) -> bool:
        return self._core.copy_on_read()  # It would wait for writers, and copy the whole value.

    def _copy(self, layout: Layout, deadline: int) -> Snapshot | None:
        buffer = empty((layout.size,), _BYTE)
        if (version := self._core.copy_out(layout.hash, [0], [buffer], deadline)) is None:
            return None
        buffer.flags.writeable = False
        return Snapshot(layout.join(layout.views(buffer)), version)

    def _assign(
        self, old: Layout | None, value: Any, resize: Collection[str], deadline: int
    ) -> int | None:
        layout, arrays = conform(self._label, self._spec.attributes, old, value, resize)
        return self._write(old, layout, arrays, None, deadline)

    def _combine(self, name: str, delta: Any, timeout: float | None) -> int:
        def combine(layout: Layout, deadline: int) -> int | None:
            operations = [None, *layout.operations(name)]
            parts = zip(layout.types, layout.split(delta), strict=True)
            arrays = [kind.convert(part, False) for kind, part in parts]
            return self._write(layout, layout, arrays, operations, deadline)

        return self._attempt(combine, timeout)

    def _write(
        self, old: Layout | None, new: Layout, arrays: list[Array], operations: Any, deadline: int
    ) -> int | None:
        self._last_layout = new
        offsets, pieces = [0, *new.offsets], [new.header, *arrays]
        old_hash = old.hash if old else 0
        return self._core.write(old_hash, new.hash, new.size, offsets, pieces, operations, deadline)

    def _attempt(
        self, call: Callable[[Layout, int], Result | None], timeout: float | None
    ) -> Result:
        """Repeat a call that gives None when another process has just changed the shape."""
        deadline = deadline_after(timeout, self._label)
        while layout := self._layout(deadline):
            if (result := call(layout, deadline)) is not None:
                return result
        raise FailedPreconditionError(
            f"{self._label} has no value yet; assign one, or call wait_newer(0) if another process "
            f"will"
        )

    def _layout(self, deadline: int) -> Layout | None:
        """That of the value now, or None if there is no value."""
        while live := self._core.layout():
            if (layout := self._last_layout) and layout.hash == live:
                return layout
            if pin := self._core.pin(deadline):
                self._last_layout = Layout.parse(self._label, pin, pin.layout)
                continue
            length = np.zeros(1, "<u8")
            if self._core.copy_out(live, [0], [length], deadline, is_value=False):
                size = LENGTH_BYTES + min(int(length[0]), _LONGEST_LAYOUT)
                self._check_reach(live, size, deadline)
                header = np.zeros(size, _BYTE)
                if self._core.copy_out(live, [0], [header], deadline, is_value=False):
                    self._last_layout = Layout.parse(self._label, header, live)
        return None

    def _check_reach(self, layout: int, size: int, deadline: int) -> None:
        """The variable is damaged if its buffer has fewer bytes."""
        self._core.copy_out(layout, [size], [np.empty(0)], deadline, is_value=False)


def _each(function: Callable[[Any], Any], given: Any) -> Any:
    if isinstance(given, dict):
        return {key: function(part) for key, part in given.items()}
    return None if given is None else function(given)
