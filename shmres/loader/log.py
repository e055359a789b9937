"""A list that is never changed, and yet grows in constant time."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Self


class Log:
    __slots__ = ("_count", "_items")

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self._items = list(items)
        self._count = len(self._items)

    def plus(self, item: Any) -> Self:
        """The two share their items, unless this one has been added to before."""
        longer = object.__new__(type(self))
        is_the_longest = 0 < self._count == len(self._items)
        longer._items = self._items if is_the_longest else list(self)
        longer._items.append(item)
        longer._count = self._count + 1
        return longer

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._items, self._count)

    def __len__(self) -> int:
        return self._count
