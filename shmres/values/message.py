"""The type of the values of a `Queue`: whatever `multiprocessing` can send."""

import io
import sys
import warnings
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

from shmres.values import pickling
from shmres.values.any_value import AnyValue


class Message(AnyValue):
    """Connections and sockets need multiprocessing's reducers: plain pickle sends a bare number."""

    def __init__(self, label: str) -> None:
        super().__init__(label)
        self.reducers = _Reducers()

    def dumps(self, value: Any) -> tuple[bytes, list[memoryview]]:
        data, views = super().dumps(value)
        torch = sys.modules.get("torch")
        if torch and any(
            isinstance(one, torch.Tensor) and one.is_shared() for one in _owners(views)
        ):
            warnings.warn(
                "shmres copies a tensor that is put in a queue, even one in shared memory, so "
                "neither side will see the other's writes; pass it as an argument of Process to "
                "share it, or put tensor.clone() if a copy is what you want",
                RuntimeWarning,
                stacklevel=3,
            )
        return data, views


def _owners(views: list[memoryview]) -> Iterator[Any]:
    for view in views:
        owner = getattr(view.obj, "owner", None)
        yield from owner if isinstance(owner, list) else [owner]


class _Reducers:
    """multiprocessing's, but not torch's, whose tensors arrive only while their sender lives."""

    def __init__(self) -> None:
        self._last: tuple[object, pickling.Reducers] = None, {}

    def __call__(self) -> pickling.Reducers:
        table = ForkingPickler(io.BytesIO()).dispatch_table
        seen, ours = self._last
        if table != seen:  # Any import may register more.
            ours = {cls: reduce for cls, reduce in table.items() if not _is_torchs(reduce)}
            self._last = table, ours
        return ours


def _is_torchs(reduce: Any) -> bool:
    return getattr(reduce, "__module__", None) == "torch.multiprocessing.reductions"
