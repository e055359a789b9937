"""Reading records that lie anywhere in a reader's raw files."""

import numpy as np
from numpy.typing import NDArray

from shmres._core.reader.mapped import MappedFiles
from shmres.reader.files import Files
from shmres.reader.open_files import RawFile
from shmres.reader.records import Bytes


class Gatherer:
    """It keeps every file open and mapped."""

    def __init__(self, files: Files) -> None:
        self.record_bytes = files.framing.record
        self._opened = [RawFile(files.original(n), files.framing) for n in range(len(files.names))]
        self._starts = np.cumsum([0, *(file.count for file in self._opened)])
        self._changed = [file.changed for file in self._opened]
        self._mapped = MappedFiles(
            [(file.fd, file.length or 0, file.count) for file in self._opened], files.framing
        )

    def gather(self, indices: NDArray[np.uint32], rows: Bytes) -> None:
        """Fill `rows` with those records, which are counted through all the files."""
        if self._mapped.gather(indices, rows, self._changed):
            return
        # Plain reads find out what is wrong, if anything is: a file may only have been renamed.
        numbers = self._starts.searchsorted(indices, "right") - 1
        for row, number, start in zip(rows, numbers, indices - self._starts[numbers], strict=True):
            row[:] = self._opened[number].take(int(start), 1)[0]
        self._changed = [file.changed for file in self._opened]
