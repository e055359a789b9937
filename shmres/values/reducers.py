"""How multiprocessing pickles connections, sockets, and whatever a program has registered."""

import io
from multiprocessing.reduction import ForkingPickler
from typing import Any

from shmres.values.pickling import Reducers


def of_multiprocessing() -> Reducers:
    return ForkingPickler(io.BytesIO()).dispatch_table


def is_fleeting(reduce: Any) -> bool:
    """torch's tensors arrive only once, and only while their sender lives."""
    return getattr(reduce, "__module__", None) == "torch.multiprocessing.reductions"


class Lasting:
    """Gives those that are not fleeting."""

    def __init__(self) -> None:
        self._last: tuple[object, Reducers] = None, {}

    def __call__(self) -> Reducers:
        table = of_multiprocessing()
        seen, ours = self._last
        if table != seen:  # Any import may register more.
            ours = {cls: reduce for cls, reduce in table.items() if not is_fleeting(reduce)}
            self._last = table, ours
        return ours
