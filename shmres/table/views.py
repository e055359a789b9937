"""A table's values and items. Each pass is over one export, and so sees one moment."""

from collections.abc import ItemsView, Iterator, ValuesView
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from shmres.table.base import Table

ABSENT = object()


class Values(ValuesView[Any]):
    _mapping: "Table"

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._mapping._pairs())

    def __contains__(self, value: object) -> bool:
        return any(_equal(own, value) for own in self)


class Items(ItemsView[Any, Any]):
    _mapping: "Table"

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return self._mapping._pairs()

    def __contains__(self, item: Any) -> bool:
        """An absent key has no item, though the table may have a default for it."""
        if not (isinstance(item, tuple) and len(item) == 2):
            return False
        own = self._mapping.get(item[0], ABSENT)
        return own is not ABSENT and _equal(own, item[1])


def _equal(own: Any, given: Any) -> bool:
    return np.array_equal(own, given) if isinstance(own, np.ndarray) else bool(own == given)
