"""Iterating over a call until the end of the data."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from shmres.errors import OutOfRangeError

Item = TypeVar("Item")


class UntilEnd(Iterator[Item]):
    """Not a generator, so that a loop can go on after an item that raised."""

    def __init__(self, take: Callable[[], Item]) -> None:
        self._take: Callable[[], Item] | None = take

    def __next__(self) -> Item:
        if (take := self._take) is not None:
            try:
                return take()
            except OutOfRangeError:
                self._take = None
        raise StopIteration
