"""What a reader returns, and where records lie in a file."""

import dataclasses
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


@dataclasses.dataclass(eq=False, slots=True)
class Records:
    """Consecutive records of one file.

    >>> np.arange(6, dtype="uint8").tofile("data.bin")
    >>> records = shmres.FixedLengthRecordReader("data.bin", record_bytes=3).read_up_to(10)
    >>> records.keys, records.values.tolist()
    (['data.bin:0', 'data.bin:1'], [[0, 1, 2], [3, 4, 5]])
    """

    values: Bytes
    """Of shape `[count, record_bytes]`. The caller owns it."""
    file: str
    """As it was given to the reader."""
    start: int
    """The number of the first record in that file."""

    @property
    def keys(self) -> list[str]:
        return [f"{self.file}:{number}" for number in range(self.start, self.start + len(self))]

    def __len__(self) -> int:
        return len(self.values)


class Framing(NamedTuple):
    """Sizes in bytes. The hop runs from one record's start to the next one's."""

    record: int
    header: int
    footer: int
    hop: int

    def offset(self, number: int) -> int:
        return self.header + number * self.hop

    def span(self, count: int) -> int:
        """The bytes from the start of a record to the end of the last of `count`."""
        return (count - 1) * self.hop + self.record

    def count(self, length: int) -> int:
        """The records in a file of `length` bytes."""
        return max(0, (length - self.header - self.footer - self.record) // self.hop + 1)

    def left_over(self, length: int) -> int:
        """The bytes that belong to nothing; negative if the header and footer do not even fit."""
        body, count = length - self.header - self.footer, self.count(length)
        return max(0, body - max(self.span(count), count * self.hop)) if count else body

    def view(self, data: bytes | bytearray, count: int, offset: int = 0) -> Bytes:
        """`count` records of `data`, the first at `offset`, without a copy."""
        return np.ndarray((count, self.record), np.uint8, data, offset, (self.hop, 1))
