"""The values and items of a table or a cache. Each pass is over one call of its `pairs`."""

from collections.abc import Callable, ItemsView, Iterator, ValuesView
from typing import Any

import numpy as np

ABSENT: Any = object()

Pairs = Callable[[], Iterator[tuple[Any, Any]]]


class Values(ValuesView[Any]):
    def __init__(self, mapping: Any, pairs: Pairs) -> None:
        self._mapping, self._pairs = mapping, pairs

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._pairs())

    def __contains__(self, value: object) -> bool:
        return any(_equal(own, value) for own in self)


class Items(ItemsView[Any, Any]):
    def __init__(self, mapping: Any, pairs: Pairs) -> None:
        self._mapping, self._pairs = mapping, pairs

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return self._pairs()

    def __contains__(self, item: Any) -> bool:
        """An absent key has no item, though a table may have a default for it."""
        if not (isinstance(item, tuple) and len(item) == 2):
            return False
        own = self._mapping.get(item[0], ABSENT)
        return own is not ABSENT and _equal(own, item[1])


def _equal(own: Any, given: Any) -> bool:
    return np.array_equal(own, given) if isinstance(own, np.ndarray) else bool(own == given)
