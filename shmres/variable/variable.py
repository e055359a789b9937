"""Variable: creating one, and attaching to one."""

import dataclasses
from typing import Any

from shmres._core.base.waiting import deadline_after
from shmres.store.handle import DataType, ResourceHandle
from shmres.store.identity import Identity
from shmres.store.resource import IfExists
from shmres.store.spec import Settings
from shmres.variable import declaration
from shmres.variable.sparse import SparseCalls


class Variable(SparseCalls):
    """An array, or a dict of arrays, with a version. A value that was read never changes.

    >>> weights = shmres.Variable([1.0, 2.0])
    >>> before = weights.read()
    >>> version = weights.assign_add([10, 10])
    >>> before.tolist(), weights.read().tolist()
    ([1.0, 2.0], [11.0, 12.0])

    - `initial_value`: the first value, or a function that returns it, which only the creator calls.
      A variable that has a value already keeps it.
    - `dtype`, `shape`: fixed by these or by the first value, except dimensions declared None. For
      a dict, each may be a dict by key.

    Every write is atomic: others see all of it or none, even if the writer is killed, and
    concurrent writes lose no update. A `read()` and then an `assign()` are two calls, between which
    another may write. `Resource` explains the other keywords.

    Each `scatter_*` takes `updates` that are a scalar or have the shape `gather` would give.
    Repeated indices apply one by one, in order. Each returns the new version.
    """

    # From the constructor's arguments, until it returns.
    _initial: Any = None
    _declared: Settings | None = None

    def __init__(
        self,
        initial_value: Any = None,
        *,
        dtype: Any = None,
        shape: Any = None,
        container: str = "",
        shared_name: str = "",
        persist: bool = False,
        if_exists: IfExists = "attach",
        timeout: float | None = None,
    ) -> None:
        identity = self._identify(container, shared_name)
        self._initial, self._declared = (
            initial_value,
            declaration.declare(self._label, dtype, shape),
        )
        self._deadline = deadline_after(timeout, self._label)
        self._open(identity, self._declared, persist, if_exists, timeout)
        self._initial = self._declared = None

    @property
    def value(self) -> Any:
        """Refused, since an attribute is not shared: use `read()` and `assign()`."""
        raise AttributeError("a variable has no attribute 'value'; use read()")

    @value.setter
    def value(self, value: Any) -> None:
        raise AttributeError(f"setting .value would share nothing; use assign() [{self._label}]")

    def stats(self) -> dict[str, Any]:
        """The mode, the version, the buffers and which are pinned, and the copies made."""
        return super().stats() | self._core.stats()

    def _plan(self, attributes: Settings) -> Settings:
        if callable(self._initial):
            self._initial = self._initial()
        if self._initial is not None:
            layout, arrays = declaration.conform(self._label, attributes, None, self._initial)
            self._initial, self._last_layout = layout.join(arrays), layout
        return {}

    def _new_handle(self, identity: Identity, attributes: Settings) -> ResourceHandle:
        known: Any = [(None, attributes["dtype"], None)]
        if self._last_layout:
            known = self._last_layout.entries
        entries: Any = []
        for key, type_name, shape in known:
            declared = declaration.declared_for(attributes["shape"], key)
            dims = (
                shape if declared is None else [-1 if size is None else size for size in declared]
            )
            if isinstance(type_name, str):
                entries.append((DataType.__members__.get(type_name, DataType.invalid), dims))
        handle = super()._new_handle(identity, attributes)
        return dataclasses.replace(handle, dtypes_and_shapes=entries)

    def _differences(self, attributes: Settings) -> Settings:
        """What either side left out is compared with the live value instead."""
        differences = super()._differences(attributes)
        return {key: pair for key, pair in differences.items() if None not in pair}

    def _audit(self) -> None:
        super()._audit()
        deadline = deadline_after(0, self._label)
        if layout := self._layout(deadline):
            self._check_reach(layout.hash, layout.size, deadline)

    def _finish_constructor(self) -> None:
        if self._declared is None:
            return
        value = None if callable(self._initial) else self._initial
        if value is not None and not self.is_initialized():
            # Also when attaching: whoever made the variable without a value may be waiting for one.
            wanted = self._spec.attributes | {
                k: v for k, v in self._declared.items() if v is not None
            }
            layout, arrays = declaration.conform(self._label, wanted, None, value)
            declaration.check_agreement(self._spec.attributes, layout)
            if self._write(None, layout, arrays, None, self._deadline):
                return
        if live := self._layout(self._deadline):
            declaration.check_agreement(self._declared, live)
            if value is not None:
                declaration.conform(self._label, self._spec.attributes, live, value)
