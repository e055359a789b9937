"""How resources pickle, and connections, sockets and whatever else multiprocessing knows of."""

import copyreg
import io
from multiprocessing.reduction import ForkingPickler
from typing import Any

from shmres.store.sending import Post, Sendable


def of_multiprocessing() -> dict[type, Any]:
    return ForkingPickler(io.BytesIO()).dispatch_table


def is_fleeting(reduce: Any) -> bool:
    """torch's tensors arrive only once, and only while their sender lives."""
    return getattr(reduce, "__module__", None) == "torch.multiprocessing.reductions"


class Reducer:
    """It serves one value, which may be pickled twice, and reduces each part only once."""

    shares_tensors = False

    def __init__(self, post: Post) -> None:
        self.post = post
        self._reduced: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        reduce = self.post.reduce if isinstance(value, Sendable) else self._function_for(value)
        if reduce is None:
            return NotImplemented
        if id(value) not in self._reduced:
            self._reduced[id(value)] = value, reduce(value)
        return self._reduced[id(value)][1]

    def _function_for(self, value: Any) -> Any:
        return None


class Lasting(Reducer):
    """With those of multiprocessing's that do not need the sender to stay."""

    _table: dict[type, Any] | None = None

    def _function_for(self, value: Any) -> Any:
        self._table = self._table or of_multiprocessing()  # Any import may register more.
        reduce = self._table.get(cls := type(value))
        is_its_own = reduce is not None and reduce is not copyreg.dispatch_table.get(cls)
        return reduce if is_its_own and self._suits(reduce, value) else None

    def _suits(self, reduce: Any, value: Any) -> bool:
        return not is_fleeting(reduce)
