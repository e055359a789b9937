"""FixedLengthRecordReader."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shmres._core.base.segment import Segment
from shmres._core.base.waiting import deadline_after
from shmres._core.reader.cursor import Cursor
from shmres.errors import DataLossError, FailedPreconditionError, NotFoundError, OutOfRangeError
from shmres.reader import state as states
from shmres.reader.files import Files, file_encodings, file_names, survey
from shmres.reader.open_files import OpenFile, RawFile
from shmres.reader.records import Bytes, Records
from shmres.reader.state import Position
from shmres.store import arguments
from shmres.store.iterating import UntilEnd
from shmres.store.resource import IfExists, Resource
from shmres.store.spec import Settings, damaged
from shmres.wording import counted

Path = str | os.PathLike[str]

_KEPT_OPEN = 8  # files for each thread, since a shuffle goes back and forth between them


class FixedLengthRecordReader(Resource):
    """Reads files of equal-sized records. Each record goes to one caller, in whatever process.

    >>> np.arange(6, dtype="uint8").tofile("data.bin")
    >>> reader = shmres.FixedLengthRecordReader("data.bin", record_bytes=3)
    >>> reader.read()
    ('data.bin:0', array([0, 1, 2], dtype=uint8))

    - `files`: a path or several, read in that order. They must exist now and not change.
    - `record_bytes`, `header_bytes`, `footer_bytes`: the sizes of the parts of each file.
    - `hop_bytes`: from one record's start to the next; 0 means `record_bytes`.
    - `encoding`: `"GZIP"`, `"ZLIB"` or `""`. None means GZIP for names that end in `.gz`.

    A killed process loses at most the records of its last call. Reads never wait for data, so
    `timeout` matters only if another process is stopped while it moves the cursor. `Resource`
    explains the other keywords.
    """

    _core: Cursor

    def __init__(
        self,
        files: Path | Sequence[Path],
        record_bytes: int,
        header_bytes: int = 0,
        footer_bytes: int = 0,
        hop_bytes: int = 0,
        encoding: str | None = None,
        *,
        container: str = "",
        shared_name: str = "",
        persist: bool = False,
        if_exists: IfExists = "attach",
        timeout: float | None = None,
    ) -> None:
        identity = self._identify(container, shared_name)
        attributes = self._declare(files, record_bytes, header_bytes, footer_bytes, hop_bytes)
        attributes["encoding"] = file_encodings(self._label, attributes["files"], encoding)
        self._open(identity, attributes, persist, if_exists, timeout)

    @property
    def files(self) -> tuple[str, ...]:
        """The files, as their creator named them."""
        return self._files.names

    def read(self, *, timeout: float | None = None) -> tuple[str, Bytes]:
        """The next record's key, `"file:number"`, and bytes. `OutOfRangeError` at the end."""
        records = self.read_up_to(1, timeout=timeout)
        return f"{records.file}:{records.start}", records.values[0]

    def read_up_to(self, n: int, *, timeout: float | None = None) -> Records:
        """The next `n` records, or fewer where a file ends. `OutOfRangeError` at the end.

        A file that turns out damaged, changed or missing raises in one caller, and is then skipped.
        """
        n = arguments.integer(self._label, "n", n)
        deadline = deadline_after(timeout, self._label)
        number, opened = self._files.last_used("cursor")
        # More of the same file takes one core call: 1.07x as fast for 784 B records, 1.3x for 64 B.
        if n and type(opened) is RawFile:
            start = self._core.advance(number, opened.count, n, deadline)
            if start is not None:
                return self._take(opened, number, start, n, deadline)
        return self._read_on(n, deadline)

    def batches(self, n: int, *, timeout: float | None = None) -> Iterator[Records]:
        """Iterate over `read_up_to(n)` until the end. The iterator can go on after an error."""
        arguments.integer(self._label, "n", n, 1)
        return UntilEnd(lambda: self.read_up_to(n, timeout=timeout))

    def read_at(self, file: Path, start: int, n: int) -> Records:
        """Up to `n` records of `file` from number `start` on, leaving the cursor alone.

        Raises `OutOfRangeError` if the file has no such record. In a compressed file, going
        backwards decompresses it again from the start.
        """
        self._file.segment.check_usable()
        number = self._files.number(file)
        start = arguments.integer(self._label, "start", start, 0, arguments.MAX_BYTES)
        if arguments.integer(self._label, "n", n) == 0:
            return self._no_records(number, start)
        purpose = f"read_at {number % _KEPT_OPEN}"
        opened = self._files.borrow(purpose, number)
        count = opened.prepare(start, n)
        if count < n and opened.length is None:
            opened.prepare(start + count, 1)  # raises what stopped it
        self._files.give_back(purpose, number, opened)
        if count == 0:
            total = opened.framing.count(opened.length or 0)
            raise OutOfRangeError(
                f"{opened.label} has {counted(total, 'record')}, so no number {start:,}"
            )
        return Records(opened.take(start, count), self.files[number], start)

    def num_records_produced(self) -> int:
        """The records handed out to all callers, since the start or the last `reset()`."""
        return self._position().produced

    def num_work_units_completed(self) -> int:
        """The files finished. One counts once a call has tried to read past its last record."""
        return self._position().completed

    def reset(self, *, timeout: float | None = None) -> None:
        """Go back to the first record of the first file, and zero the counts, for all callers."""
        self._move_to(Position(), timeout)

    def serialize_state(self) -> bytes:
        """The position, for `restore_state` in this run or a later one."""
        return states.serialize(self._files, self._position())

    def restore_state(self, state: bytes, *, timeout: float | None = None) -> None:
        """Go to a saved position. The files may have been moved or copied, but not changed."""
        self._move_to(states.parse(self._files, state), timeout)

    def stats(self) -> dict[str, Any]:
        position = self._position()
        return super().stats() | {
            "files": len(self.files),
            "files_completed": position.completed,
            "records_produced": position.produced,
        }

    def _read_on(self, n: int, deadline: int) -> Records:
        files, cursor = self._files, self._core
        while True:
            version, (number, start, produced, completed) = cursor.load()
            if n == 0:
                return self._no_records(min(number, len(files.names) - 1), start)
            if number >= len(files.names):
                raise OutOfRangeError(
                    f"{self._label} has read all of its {counted(produced, 'record')}"
                )
            try:
                opened = files.borrow("cursor", number)
                count = opened.prepare(start, n)
            except (DataLossError, FailedPreconditionError, NotFoundError):
                if cursor.replace(version, (number + 1, 0, produced, completed), deadline):
                    raise
                continue
            files.give_back("cursor", number, opened)
            position = (number, start + count, produced + count, completed)
            if count < n and opened.length is not None:
                next_file = (number + 1, 0, produced + count, completed + 1)
                try:
                    opened.warn_of_left_over_bytes()
                    position = next_file
                except RuntimeWarning:  # Warnings are errors: the records first, then the error.
                    if count == 0 and cursor.replace(version, next_file, deadline):
                        raise
            if cursor.replace(version, position, deadline) and count:
                return self._take(opened, number, start, count, deadline)

    def _take(self, opened: OpenFile, number: int, start: int, n: int, deadline: int) -> Records:
        try:
            return Records(opened.take(start, n), self._files.names[number], start)
        except (DataLossError, FailedPreconditionError):  # It changed after it was opened.
            while True:
                version, (current, _, produced, completed) = self._core.load()
                if current != number:
                    raise
                next_file = (number + 1, 0, max(produced - n, 0), completed)
                self._core.replace(version, next_file, deadline)

    def _position(self) -> Position:
        return Position(*self._core.load()[1])

    def _move_to(self, position: Position, timeout: float | None) -> None:
        deadline = deadline_after(timeout, self._label)
        while not self._core.replace(self._core.load()[0], position, deadline):
            pass

    def _no_records(self, number: int, start: int) -> Records:
        values = np.empty((0, self._files.framing.record), np.uint8)
        return Records(values, self.files[number], start)

    def _declare(
        self, files: Any, record_bytes: int, header_bytes: int, footer_bytes: int, hop_bytes: int
    ) -> Settings:
        label, most = self._label, arguments.MAX_BYTES
        record_bytes = arguments.integer(label, "record_bytes", record_bytes, 1, most)
        return {
            "record_bytes": record_bytes,
            "header_bytes": arguments.integer(label, "header_bytes", header_bytes, 0, most),
            "footer_bytes": arguments.integer(label, "footer_bytes", footer_bytes, 0, most),
            "hop_bytes": arguments.integer(label, "hop_bytes", hop_bytes, 0, most) or record_bytes,
            "files": file_names(label, files),
        }

    def _plan(self, attributes: Settings) -> Settings:
        return survey(self._label, attributes["files"])

    def _bind(self, segment: Segment, *, create: bool) -> None:
        self._files = Files(self._label, self._spec.attributes, self._spec.details)
        self._core = Cursor(segment, create)

    def _audit(self) -> None:
        version, position = self._core.load()
        try:
            Position.checked(position)
        except ValueError:
            raise damaged(self._label) from None
        self._core.replace(version, position, deadline_after(0, self._label))  # to try its lock

    def _differences(self, attributes: Settings) -> Settings:
        """Files agree if they are the same files, or the same names that lead nowhere from here."""
        differences = super()._differences(attributes)
        differences.pop("files", None)
        live = self._spec.details["paths"]
        live_by_name = dict(zip(self._spec.attributes["files"], live, strict=True))
        given = tuple(
            os.path.realpath(name if os.path.exists(name) else live_by_name.get(name, name))
            for name in attributes["files"]
        )
        return differences if given == live else {"files": (live, given)}


def files_of(reader: FixedLengthRecordReader) -> Files:
    """For shmres's other packages."""
    return reader._files
