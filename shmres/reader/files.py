"""A reader's list of files, and each thread's open ones."""

import hashlib
import os
import stat
import threading
from typing import Any

import msgpack

from shmres.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from shmres.reader.open_files import CompressedFile, OpenFile, RawFile
from shmres.reader.originals import DIGEST_BYTES, Mark, Original, mark_files
from shmres.reader.records import Framing
from shmres.store.arguments import MAX_BYTES, check_counts
from shmres.store.spec import Settings
from shmres.wording import counted


def file_names(label: str, files: Any) -> tuple[str, ...]:
    try:
        paths = [files] if isinstance(files, str | bytes | os.PathLike) else files
        names = tuple(os.fsdecode(path) for path in paths)
    except TypeError:
        raise InvalidArgumentError(
            f"files must be a path or a sequence of paths, not {files!r} [{label}]"
        ) from None
    if not names:
        raise InvalidArgumentError(f"files is empty; if it came from a glob, check that [{label}]")
    return names


def file_encodings(label: str, names: tuple[str, ...], encoding: Any) -> tuple[str, ...]:
    if encoding is None:
        return tuple("GZIP" if name.lower().endswith(".gz") else "" for name in names)
    if not isinstance(encoding, str) or encoding.upper() not in ("GZIP", "ZLIB", ""):
        raise InvalidArgumentError(
            f'encoding must be "GZIP", "ZLIB", "" or None, not {encoding!r} [{label}]'
        )
    return (encoding.upper(),) * len(names)


def survey(label: str, names: tuple[str, ...]) -> Settings:
    """Check the files, and note what they hold and where they are, for attachers elsewhere."""
    sizes = tuple(_size(label, os.path.join(os.getcwd(), name)) for name in names)
    paths = tuple(os.path.realpath(name) for name in names)
    try:
        return {"paths": paths, "sizes": sizes, "marks": mark_files(paths)}
    except OSError as error:
        raise InvalidArgumentError(f"a file cannot be read: {error} [{label}]") from None


def check_survey(stored: Settings, count: int) -> None:
    """Raise unless it is what `survey` gives for that many files. Release 0.1 left no marks."""
    paths, sizes, marks = stored["paths"], stored["sizes"], stored.get("marks")
    if any(
        type(part) is not tuple or len(part) != count for part in (paths, sizes, marks or sizes)
    ):
        raise ValueError("the files are not all described")
    check_counts(*sizes, bits=63)
    if not all(type(path) is str and b"\0" not in os.fsencode(path) for path in paths):
        raise ValueError("a path is not one")
    if not all([*map(type, mark)] == [int, int, int, bytes] for mark in marks or ()):
        raise ValueError("a file's mark is not one")


def find_again(label: str, names: tuple[str, ...], saved: Settings) -> Settings:
    """Survey the files of a saved reader: where they were, or else by the names it was given."""
    places = zip(names, file_names(label, saved["paths"]), strict=True)
    details = survey(label, tuple(_find(label, name, path) for name, path in places))
    for path, size, found in zip(details["paths"], saved["sizes"], details["sizes"], strict=True):
        if found != size:
            raise FailedPreconditionError(
                f"file {path!r} had {counted(size, 'byte')} when the reader was saved, "
                f"and has {found:,} now; put the old file back [{label}]"
            )
    _check_contents(label, details, _contents(saved), "the reader")
    return details


def _find(label: str, name: str, old_path: str) -> str:
    for place in (old_path, name):
        if os.path.exists(place):
            return place
    elsewhere = "" if os.path.isabs(name) else f", or restore from a directory that has {name!r}"
    raise NotFoundError(
        f"file {old_path!r} does not exist any more; put it or a link to it there{elsewhere} "
        f"[{label}]"
    )


def _contents(details: Settings) -> bytes | None:
    marks = details.get("marks")
    return b"".join(Mark(*mark).digest for mark in marks) if marks else None


def _check_contents(label: str, details: Settings, saved: bytes | None, what: str) -> None:
    if saved is None or (found := _contents(details)) is None:
        return
    for number, path in enumerate(details["paths"]):
        digest = slice(number * DIGEST_BYTES, (number + 1) * DIGEST_BYTES)
        if found[digest] != saved[digest]:
            raise FailedPreconditionError(
                f"file {path!r} has other contents than when {what} was saved; put the "
                f"old file back, or start from the beginning [{label}]"
            )


def _size(label: str, path: str) -> int:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"file {path!r} does not exist [{label}]") from None
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"file {path!r} cannot be read: {error} [{label}]") from None
    if not (stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK)):
        raise InvalidArgumentError(f"{path!r} is not a regular file that can be read [{label}]")
    return status.st_size


class Files:
    """A reader's files, and where the records lie in them."""

    def __init__(self, label: str, attributes: Settings, details: Settings) -> None:
        self.label = label
        self.names: tuple[str, ...] = attributes["files"]
        self.encodings: tuple[str, ...] = attributes["encoding"]
        self.paths: tuple[str, ...] = details["paths"]
        self.sizes: tuple[int, ...] = details["sizes"]
        self.framing = Framing(*(attributes[f"{part}_bytes"] for part in Framing._fields))
        self._numbers = {
            name: number for names in (self.paths, self.names) for number, name in enumerate(names)
        }
        self._open = threading.local()
        self._details = details
        self._originals: dict[int, Original] = {}

    def number(self, file: Any) -> int:
        """The place of a file in the list, given its name or any path to it."""
        if isinstance(file, str | bytes | os.PathLike):
            name = os.fsdecode(file)
            number = self._numbers.get(name if name in self._numbers else os.path.realpath(name))
            if number is not None:
                return number
        raise InvalidArgumentError(f"{file!r} is not one of its files [{self.label}]")

    def borrow(self, purpose: str, number: int) -> OpenFile:
        """This thread's open file. It is reused only if given back, never after an interruption."""
        kept: tuple[int, OpenFile] | None = vars(self._open).pop(purpose, None)
        if kept and kept[0] == number:
            return kept[1]
        file = (self.original(number), self.framing)
        encoding = self.encodings[number]
        return CompressedFile(*file, encoding) if encoding else RawFile(*file)

    def last_used(self, purpose: str) -> tuple[int, OpenFile | None]:
        return getattr(self._open, purpose, (0, None))

    def give_back(self, purpose: str, number: int, opened: OpenFile) -> None:
        vars(self._open)[purpose] = number, opened

    def count_records(self, number: int) -> int:
        """A compressed file has to be read through for this."""
        opened = self.borrow("count", number)
        opened.prepare(MAX_BYTES, 1)
        opened.warn_of_left_over_bytes()
        return self.framing.count(opened.length or 0)

    def fingerprint(self) -> bytes:
        """Changes with the records, as far as names and sizes tell, but not with their folder."""
        names = [os.fsencode(os.path.basename(name)) for name in self.names]
        summary = msgpack.packb([names, self.sizes, self.encodings, self.framing])
        return hashlib.sha256(summary).digest()[:16]

    def contents(self) -> bytes | None:
        """Digests of what the files held at first, unless an older release made the reader."""
        return _contents(self._details)

    def check_contents(self, saved: bytes | None, what: str) -> None:
        """Raise if a file differs from the `contents()` that were saved with `what`."""
        _check_contents(self.label, self._details, saved, what)

    def original(self, number: int) -> Original:
        if number not in self._originals:
            marks = self._details.get("marks")
            mark = Mark(*marks[number]) if marks else None
            self._originals[number] = Original(
                self.label, self.paths[number], self.sizes[number], mark, len(self.paths)
            )
        return self._originals[number]
