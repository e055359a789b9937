"""What a batch of columns looks like to the trainer."""

from typing import Any

import numpy as np

from shmres.loader.collate import tree
from shmres.loader.collate.structure import Column, Structure


class Style:
    """numpy's: the containers of a sample, with strings in object arrays."""

    def present(self, column: Column) -> Any:
        """An array as the trainer wants it. A list stays one until `assemble`."""
        return column

    def assemble(self, structure: Structure, columns: list[Any]) -> Any:
        arrays = (np.fromiter(x, object, len(x)) if isinstance(x, list) else x for x in columns)
        return tree.build(structure.root, arrays)
