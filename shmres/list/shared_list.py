"""SharedList."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, TypeVar, cast, overload

import numpy as np

from shmres._core.base.segment import Segment
from shmres._core.list import building
from shmres._core.list.reading import ListCore
from shmres.errors import DeadlineExceededError, InvalidArgumentError, NotFoundError
from shmres.store.attaching import attach_by_handle
from shmres.store.copying import Frozen
from shmres.store.handle import ResourceHandle
from shmres.store.identity import Identity
from shmres.store.resource import IfExists, Resource
from shmres.values.any_value import AnyValue
from shmres.values.batch_plan import plan_batch
from shmres.values.schema import Schema, declare
from shmres.values.value_type import ValueType, refuse_a_table

T = TypeVar("T")


class SharedList(Frozen, Sequence[T]):
    """A read-only list that all processes hold once. Each read gives a copy, and takes no lock.

    >>> samples = shmres.SharedList((f"{n}.jpg", n % 10) for n in range(1000))
    >>> samples[42]
    ('42.jpg', 2)

    - `items`: an iterable, which is read once and never held whole, or a function that returns one.
      Under a `shared_name`, one process builds while the rest wait, and their own `items` are not
      read. If it raises or dies, the next one builds. None waits for someone else's.
    - `dtypes`, `shapes`, `names`: as for a queue. Without them an item is any value that pickles.

    `Resource` explains the other keywords.
    """

    _core: ListCore
    _items: Any
    """For `_bind` to build from."""

    def __init__(
        self,
        items: Iterable[T] | Callable[[], Iterable[T]] | None = None,
        dtypes: Any = None,
        shapes: Any = None,
        names: Any = None,
        *,
        container: str = "",
        shared_name: str = "",
        persist: bool = False,
        if_exists: IfExists = "attach",
        timeout: float | None = None,
    ) -> None:
        identity = self._identify(container, shared_name)
        attributes = declare(self._label, dtypes, shapes, names)
        if items is None:
            if shared_name in ("", ResourceHandle.ANONYMOUS_NAME) or if_exists != "attach":
                raise InvalidArgumentError(
                    f"without items it waits for a list that another process builds; give items, "
                    f'or that list\'s shared_name and if_exists="attach" [{self._label}]'
                )
        elif not (_is_iterable(items) or callable(items)):
            raise self._not_iterable(items)
        self._items = items
        try:
            held = self._wait_for_builder(identity, timeout) if items is None else None
            self._open(identity, attributes, persist, if_exists, timeout)
            if held is not None:
                held.detach()
        finally:
            del self._items

    def __len__(self) -> int:
        return self._core.length()

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        return self._core.item(index)

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        """As for a list. Arrays are equal if their shapes and values are, and NaN equals NaN."""
        if not isinstance(other, list | SharedList):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(_equal, self, other)))

    def take(
        self,
        indices: Iterable[SupportsIndex],
        *,
        out: Any = None,
        pad: bool = True,
        pad_value: Any = 0,
        return_lengths: bool = False,
    ) -> Any:
        """A batch of these items, as a queue's `dequeue_many` gives: a list, unless it is typed."""
        flat = self._indices(indices)
        plan = plan_batch(self._schema, len(flat), out, pad, pad_value, return_lengths)
        return self._core.take(flat, plan)

    def stats(self) -> dict[str, Any]:
        """`size` counts the items, and `bytes_used` is what they and their index take."""
        return super().stats() | self._core.stats()

    def _indices(self, indices: Any) -> Any:
        if isinstance(indices, Iterable) and not hasattr(indices, "__array__"):
            indices = list(indices)
        if (array := np.asarray(indices)).ndim != 1 or (
            array.size and array.dtype.kind not in "iu"
        ):
            raise InvalidArgumentError(
                f"indices must be a flat sequence of 64-bit integers, not {array.dtype} with shape "
                f"{array.shape} [{self._label}]"
            )
        return ValueType(self._label, "int64", None).cast(indices)

    def _wait_for_builder(self, identity: Identity, timeout: float | None) -> Resource:
        try:
            return attach_by_handle(
                ResourceHandle(name=identity.name), identity.container, timeout, None
            )
        except NotFoundError:
            raise DeadlineExceededError(
                f"timed out waiting for another process to build {self._label}; give items to "
                f"build it here"
            ) from None

    def _bind(self, segment: Segment, *, create: bool) -> None:
        untyped = AnyValue(self._label, self.handle)
        self._schema = Schema(self._label, self._spec.attributes, untyped)
        if create:
            building.build(segment, self._schema, self._iterable())
        self._core = ListCore(segment, self._schema)

    def _iterable(self) -> Iterable[T]:
        if self._items is None:
            raise NotFoundError(f"{self._label} was destroyed")
        items: Any = self._items if _is_iterable(self._items) else self._items()
        if not _is_iterable(items):
            raise self._not_iterable(items)
        refuse_a_table(self._label, items)
        if not isinstance(items, Iterable) and hasattr(items, "__len__"):
            # A dataset may never raise IndexError, or raise one by mistake, so its length decides.
            return (items[index] for index in range(len(items)))
        return cast("Iterable[T]", items)

    def _not_iterable(self, items: object) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"items must be an iterable or a function that returns one, but got "
            f"{type(items).__name__} [{self._label}]"
        )

    def _audit(self) -> None:
        """Each read checks what it uses."""


def _is_iterable(items: object) -> bool:
    return isinstance(items, Iterable) or hasattr(type(items), "__getitem__")


def _equal(own: Any, other: Any) -> bool:
    """A list knows its own arrays and NaNs by identity, which copies lack."""
    for sequence in (tuple, list):
        if isinstance(own, sequence) and isinstance(other, sequence):
            return len(own) == len(other) and all(map(_equal, own, other))
    if isinstance(own, dict) and isinstance(other, dict):
        return own.keys() == other.keys() and all(_equal(own[key], other[key]) for key in own)
    if not any(isinstance(one, float) or hasattr(one, "__array__") for one in (own, other)):
        return bool(own == other)
    for array, rows in ((own, other), (other, own)):
        if isinstance(rows, tuple | list):  # as a typed list gives arrays for lists
            return np.shape(array)[:1] == (len(rows),) and all(map(_equal, array, rows))
    if np.shape(own) != np.shape(other):
        return False
    equal = (own == other) | ((own != own) & (other != other))
    return bool(equal.all() if hasattr(equal, "all") else equal)
