"""The memory in which saves wait. It ends with the later of the trainer and its writer."""

import contextlib
import mmap
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgpack

from shmres.workers.board import cells_and_rows

COPIES = 3  # the last two, and the one that is being made

# The trainer's cells. Saves are numbered from 1, and the numbers up to LATEST are whole.
LATEST, IS_ENDING = range(2)
# The writer's. It has tried to write every save up to TRIED that was wanted.
TRIED, FAILURES, FAILED_STEP, ERRNO, HAS_ENDED = range(2, 7)
# In a slot's row. The last two hold the save's number if they apply to it, and so need no reset.
_NUMBER, _STEP, _REPEAT, _INDEX_AT, _INDEX_END, _WANTED, _SYNCED = range(7)

_POPULATE_WRITE = 23  # for madvise, since Linux 5.14

Index = Sequence[tuple[str, int, int]]
"""The name, the offset and the size of each record."""


class Save(NamedTuple):
    number: int
    slot: int
    step: int
    repeat: int
    """How often this job has saved that step before."""
    is_owed: bool
    is_synced: bool


class Slots:
    def __init__(self, files: Sequence[int]) -> None:
        """It takes over the descriptors: that of the cells, and one for each copy."""
        self.files = files
        self.cells, self._rows = cells_and_rows(mmap.mmap(files[0], 0))
        self._maps: dict[int, mmap.mmap] = {}

    def close(self) -> None:
        files, self.files, self._maps = self.files, (), {}
        for file in files:
            os.close(file)

    def saves(self) -> list[Save]:
        """The oldest first."""
        latest, tried, found = self.cells[LATEST], self.cells[TRIED], []
        for slot, row in enumerate(self._rows):
            if 0 < (number := row[_NUMBER]) <= latest:
                is_owed, is_synced = row[_WANTED] == number > tried, row[_SYNCED] == number
                found.append(Save(number, slot, row[_STEP], row[_REPEAT], is_owed, is_synced))
        return sorted(found)

    def bytes_used(self) -> int:
        return sum(os.fstat(file).st_blocks * 512 for file in self.files)

    # The trainer's side.

    def free_slot(self, kept: int) -> int | None:
        """The first that holds neither one of the last `kept` saves nor one that is owed."""
        saves = self.saves()
        taken = {save.slot for save in saves if save.is_owed or save in saves[-kept:]}
        return next((slot for slot in range(COPIES) if slot not in taken), None)

    @contextlib.contextmanager
    def filling(
        self, slot: int, index: Index, step: int, repeat: int, is_wanted: bool
    ) -> Iterator[mmap.mmap]:
        """The block is to copy the records to their offsets."""
        row, number, packed = self._rows[slot], self.cells[LATEST] + 1, msgpack.packb(index)
        at = index[-1][1] + index[-1][2]
        row[_NUMBER] = 0
        memory = self._memory(slot, end := at + len(packed))
        yield memory
        memory[at:end] = packed
        row[_STEP], row[_REPEAT], row[_INDEX_AT], row[_INDEX_END] = step, repeat, at, end
        row[_WANTED], row[_NUMBER] = number * is_wanted, number
        # Commit. Killed before: the earlier saves stand. After: the writer has this one, whole.
        self.cells[LATEST] = number

    def want(self, save: Save) -> None:
        self._rows[save.slot][_WANTED] = save.number

    def _memory(self, slot: int, size: int) -> mmap.mmap:
        if slot not in self._maps or len(self._maps[slot]) < size:
            file = self.files[1 + slot]
            os.ftruncate(file, size + size // 8 + (1 << 20))  # Room to grow costs nothing.
            self._maps[slot] = mmap.mmap(file, 0)
            with contextlib.suppress(OSError):  # Then the copy faults the pages in, one by one.
                self._maps[slot].madvise(_POPULATE_WRITE, 0, size)
        return self._maps[slot]

    # The writer's side.

    def records(self, save: Save) -> list[tuple[str, memoryview]]:
        row = self._rows[save.slot]
        memory = memoryview(mmap.mmap(self.files[1 + save.slot], 0, prot=mmap.PROT_READ))
        index = msgpack.unpackb(memory[row[_INDEX_AT] : row[_INDEX_END]])
        return [(name, memory[at : at + size]) for name, at, size in index]

    def note_synced(self, save: Save) -> None:
        self._rows[save.slot][_SYNCED] = save.number

    def note_failure(self, save: Save, error: OSError) -> None:
        self.cells[FAILED_STEP], self.cells[ERRNO] = save.step, error.errno or 0
        self.cells[FAILURES] += 1
