"""The type of the values of a `Queue`: whatever `multiprocessing` can send."""

import sys
import warnings
from collections.abc import Iterator
from typing import Any

from shmres.values import reducers
from shmres.values.any_value import AnyValue


class Message(AnyValue):
    """Connections and sockets need multiprocessing's reducers: plain pickle sends a bare number."""

    def __init__(self, label: str) -> None:
        super().__init__(label)
        self.reducers = reducers.Lasting()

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
