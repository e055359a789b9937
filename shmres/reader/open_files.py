"""One thread's access to the records of one file, raw or compressed.

Reading is in two steps, `prepare` and `take`, so that the shared cursor can move in between: a
record is claimed only once it is known to exist. Files are read by offset, so a forked child can
go on with its parent's descriptors. Every read ends with a look at the file's change time, which a
writer moves before it moves any bytes.
"""

import os
import warnings
import zlib
from collections.abc import Callable

import numpy as np

from shmres._core.elements.results import empty
from shmres._core.reader.file import read_into
from shmres.errors import DataLossError, NotFoundError
from shmres.reader.originals import Original
from shmres.reader.records import Bytes, Framing
from shmres.wording import counted

_BYTE = np.dtype(np.uint8)
_CHUNK = 256 << 10
_WINDOW_BITS = {"GZIP": 16 + zlib.MAX_WBITS, "ZLIB": zlib.MAX_WBITS}


class OpenFile:
    length: int | None
    """Of the contents, once it is known."""
    fd = -1

    def __init__(self, original: Original, framing: Framing) -> None:
        self.label, self.framing, self._original = original.label, framing, original
        try:
            self.fd = os.open(original.path, os.O_RDONLY)
        except FileNotFoundError:
            raise NotFoundError(
                f"{self.label} no longer exists; put it back, or create a new reader"
            ) from None
        self.changed = original.verify(self.fd)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # `os` may be gone at exit
        if self.fd >= 0:
            close(self.fd)

    def prepare(self, start: int, wanted: int) -> int:
        """How many of `wanted` records from `start` on can be read.

        Fewer means that the file ends, or, if `length` is still unknown, that the next is damaged.
        """
        raise NotImplementedError

    def take(self, start: int, count: int) -> Bytes:
        """A new array of records that were just prepared."""
        raise NotImplementedError

    def _read_into(self, array: Bytes, offset: int) -> None:
        while (changed := read_into(self.fd, array, offset)) != self.changed:
            if changed is None:
                raise DataLossError(f"{self.label} was cut short while it was being read")
            self.changed = self._original.verify(self.fd)  # It may only have been renamed.

    def warn_of_left_over_bytes(self) -> None:
        length = self.length or 0
        if left_over := self.framing.left_over(length):
            verb = "makes" if left_over == 1 else "make"
            problem = (
                f"ends with {counted(left_over, 'byte')} that {verb} no whole record"
                if left_over > 0
                else f"has {counted(length, 'byte')}, fewer than its header and footer"
            )
            warnings.warn(
                f"{self.label} {problem}; check record_bytes, header_bytes and footer_bytes",
                RuntimeWarning,
                stacklevel=3,
            )


class RawFile(OpenFile):
    def __init__(self, original: Original, framing: Framing) -> None:
        super().__init__(original, framing)
        self.length, self.count = original.size, framing.count(original.size)

    def prepare(self, start: int, wanted: int) -> int:
        return max(0, min(wanted, self.count - start))

    def take(self, start: int, count: int) -> Bytes:
        record, header, _, hop = framing = self.framing
        values = empty((count, record), _BYTE)
        if hop == record and read_into(self.fd, values, header + start * hop) == self.changed:
            return values  # The usual case. The rest also deals with a file that was touched.
        step = max(1, _CHUNK // hop)  # so that the gaps between records cost no memory
        for first in range(0, count, step):
            rows = values[first : first + step]
            span = bytearray(framing.span(len(rows)))
            self._read_into(np.frombuffer(span, np.uint8), framing.offset(start + first))
            rows[...] = framing.view(span, len(rows))
        return values


class CompressedFile(OpenFile):
    """Decompresses forwards, keeping only what was last prepared. Going back starts over."""

    def __init__(self, original: Original, framing: Framing, encoding: str) -> None:
        super().__init__(original, framing)
        self._encoding = encoding
        self._rewind()

    def _rewind(self) -> None:
        self.length = None
        self._inflater = zlib.decompressobj(_WINDOW_BITS[self._encoding])
        self._input, self._input_end = b"", 0  # read from the file, and not yet decompressed
        self._window, self._window_end = bytearray(), 0  # decompressed, and not yet cut up
        self._records, self._first = bytearray(), 0

    def prepare(self, start: int, wanted: int) -> int:
        if start < self._first:
            self._rewind()
        record = self.framing.record
        del self._records[: (start - self._first) * record]
        self._first = start
        while (ready := self._cut_records(wanted)) < wanted and self.length is None:
            try:
                data = self._inflate()
            except DataLossError:
                if ready:
                    break
                raise
            self._window += data
            self._window_end += len(data)
            if not data:
                self.length = self._window_end
        return min(ready, wanted)

    def take(self, start: int, count: int) -> Bytes:
        record = self.framing.record
        return np.frombuffer(self._records, np.uint8, count * record).reshape(count, record).copy()

    def _cut_records(self, wanted: int) -> int:
        """Move whole records out of the window, up to `wanted` in all, and count those ready."""
        framing = self.framing
        ready = len(self._records) // framing.record
        window_start = self._window_end - len(self._window)
        count = min(wanted - ready, framing.count(self._window_end) - self._first - ready)
        if count > 0:
            offset = framing.offset(self._first + ready) - window_start
            self._records += framing.view(self._window, count, offset).tobytes()
            ready += count
        del self._window[: framing.offset(self._first + ready) - window_start]
        return ready

    def _inflate(self) -> bytes:
        """The next bytes of the contents, or none at their end."""
        while True:
            if not self._input:
                piece = np.empty(min(_CHUNK // 4, self._original.size - self._input_end), _BYTE)
                self._read_into(piece, self._input_end)
                self._input = piece.tobytes()
                self._input_end += len(self._input)
            exhausted = not self._input
            if self._inflater.eof:
                if exhausted:
                    return b""
                # Another member may follow, or zeroes that fill the last block of an archive.
                self._input = self._input.lstrip(b"\0")
                if self._input:
                    self._inflater = zlib.decompressobj(_WINDOW_BITS[self._encoding])
                continue
            try:
                data = self._inflater.decompress(self._input, _CHUNK)
            except zlib.error as error:
                raise DataLossError(
                    f"{self.label} is damaged, or is not {self._encoding} data ({error}); check "
                    f"the file and encoding="
                ) from None
            inflater = self._inflater
            self._input = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if data:
                return data
            if exhausted and not inflater.eof:
                raise DataLossError(
                    f"{self.label} is cut short: its {self._encoding} data stops after "
                    f"{counted(self._input_end, 'byte')}; fetch or write the file again"
                )
