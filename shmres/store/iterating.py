"""Iterating over a call until the end of the data."""

from collections.abc import Callable, Generator
from types import GeneratorType
from typing import Any, TypeVar

from shmres.errors import OutOfRangeError

Item = TypeVar("Item")


class UntilEnd(Generator[Item, Any, None]):
    """Like a generator, except that a loop can go on after an item that raised."""

    def __init__(self, take: Callable[[], Item]) -> None:
        self._take: Callable[[], Item] | None = take

    def __next__(self) -> Item:
        if (take := self._take) is not None:
            try:
                return take()
            except OutOfRangeError:
                self._take = None
        raise StopIteration

    def send(self, value: Any) -> Item:
        return next(self)

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> Item:
        self._take = None
        return super().throw(error, value, traceback)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Release 0.1 gave generators, so `inspect.isgenerator` must still say yes."""
        return GeneratorType
