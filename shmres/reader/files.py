"""A reader's list of files, and each thread's open ones."""

import hashlib
import os
import stat
import threading
from typing import Any

import msgpack

from shmres.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from shmres.reader.records import Framing
from shmres.reader.sources import CompressedSource, FileSource, RawSource
from shmres.store.arguments import MAX_BYTES
from shmres.store.spec import Settings


def file_names(label: str, files: Any) -> tuple[str, ...]:
    try:
        paths = [files] if isinstance(files, str | bytes | os.PathLike) else files
        names = tuple(os.fsdecode(path) for path in paths)
    except TypeError:
        raise InvalidArgumentError(
            f"{label}: files must be a path or a sequence of paths, not {files!r}"
        ) from None
    if not names:
        raise InvalidArgumentError(f"{label}: files is empty; if it came from a glob, check that")
    return names


def file_encodings(label: str, names: tuple[str, ...], encoding: Any) -> tuple[str, ...]:
    if encoding is None:
        return tuple("GZIP" if name.lower().endswith(".gz") else "" for name in names)
    if not isinstance(encoding, str) or encoding.upper() not in ("GZIP", "ZLIB", ""):
        raise InvalidArgumentError(
            f'{label}: encoding must be "GZIP", "ZLIB", "" or None, not {encoding!r}'
        )
    return (encoding.upper(),) * len(names)


def survey(label: str, names: tuple[str, ...]) -> Settings:
    """Check the files, and note where they are for attachers in other directories."""
    sizes = tuple(_size(label, os.path.join(os.getcwd(), name)) for name in names)
    return {"paths": tuple(os.path.realpath(name) for name in names), "sizes": sizes}


def find_again(
    label: str, names: tuple[str, ...], paths: tuple[str, ...], sizes: tuple[int, ...]
) -> Settings:
    """Survey the files of a saved reader: where they were, or else where their names lead now."""
    places = zip(names, file_names(label, paths), strict=True)
    details = survey(label, tuple(path if os.path.exists(path) else name for name, path in places))
    for path, size, found in zip(details["paths"], sizes, details["sizes"], strict=True):
        if found != size:
            raise FailedPreconditionError(
                f"{label}: file {path!r} had {size:,} bytes when the reader was saved, and has "
                f"{found:,} now; put the old file back"
            )
    return details


def _size(label: str, path: str) -> int:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"{label}: file {path!r} does not exist") from None
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"{label}: file {path!r} cannot be read: {error}") from None
    if not (stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK)):
        raise InvalidArgumentError(f"{label}: {path!r} is not a regular file that can be read")
    return status.st_size


class Files:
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

    def number(self, file: Any) -> int:
        """The place of a file in the list, given its name or any path to it."""
        if isinstance(file, str | bytes | os.PathLike):
            name = os.fsdecode(file)
            number = self._numbers.get(name if name in self._numbers else os.path.realpath(name))
            if number is not None:
                return number
        raise InvalidArgumentError(f"{self.label}: {file!r} is not one of its files")

    def borrow(self, purpose: str, number: int) -> FileSource:
        """This thread's source. Only one that is given back is reused, never an interrupted one."""
        kept: tuple[int, FileSource] | None = vars(self._open).pop(purpose, None)
        if kept and kept[0] == number:
            return kept[1]
        file = (self.label, self.paths[number], self.sizes[number], self.framing)
        encoding = self.encodings[number]
        return CompressedSource(*file, encoding) if encoding else RawSource(*file)

    def last_used(self, purpose: str) -> tuple[int, FileSource | None]:
        return getattr(self._open, purpose, (0, None))

    def give_back(self, purpose: str, number: int, source: FileSource) -> None:
        vars(self._open)[purpose] = number, source

    def count_records(self, number: int) -> int:
        """A compressed file has to be read through for this."""
        source = self.borrow("count", number)
        source.prepare(MAX_BYTES, 1)
        source.warn_of_left_over_bytes()
        return self.framing.count(source.length or 0)

    def fingerprint(self) -> bytes:
        """Changes with the records, as far as names and sizes tell, but not with their folder."""
        names = [os.fsencode(os.path.basename(name)) for name in self.names]
        summary = msgpack.packb([names, self.sizes, self.encodings, self.framing])
        return hashlib.sha256(summary).digest()[:16]
