"""One rank's file: a zip archive as `torch.save` lays it out, ending in a checksum of it all."""

import os
import struct
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

_ROOT = "archive/"
_ALIGNMENT = 64
_SEAL, _BLANK = b"xxh3-128 ", b"0" * 32  # the archive's comment, as it is while it is summed
_CHUNK = 1 << 20  # It stays in the cache from one checksum to the next.
_HEADER_SIZE = 30 + 4 + 20  # of a record, with the header of its padding and its 64-bit sizes


class _Summing:
    """It cannot seek, so `zipfile` writes each byte once."""

    def __init__(self, file: BinaryIO) -> None:
        self.sum, self.tell, self.flush, self._file = xxhash.xxh3_128(), file.tell, file.flush, file

    def write(self, data: bytes) -> int:
        self.sum.update(data)
        return self._file.write(data)


def write(path: Path, records: Iterable[tuple[str, memoryview]]) -> None:
    """And sync."""
    with open(path, "wb", buffering=_CHUNK // 4) as file:
        sink: Any = _Summing(file)
        with zipfile.ZipFile(sink, "w") as archive:
            archive.comment = _SEAL + _BLANK
            for name, data in records:
                info = zipfile.ZipInfo(_ROOT + name)
                padding = -(file.tell() + _HEADER_SIZE + len(info.filename)) % _ALIGNMENT
                info.extra = struct.pack(f"<2sH{padding}x", b"FB", padding)  # for mmap=True
                with archive.open(info, "w", force_zip64=True) as record:
                    for at in range(0, len(data), _CHUNK):
                        record.write(data[at : at + _CHUNK])
        file.seek(-len(_BLANK), os.SEEK_END)
        file.write(sink.sum.hexdigest().encode())
        file.flush()
        os.fsync(file.fileno())


def is_sealed(path: Path) -> bool:
    """Whether it ends as ours do. Any other file may be the user's."""
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        file.seek(max(path.stat().st_size - len(_SEAL + _BLANK), 0))
        return file.read(len(_SEAL)) == _SEAL


def damage(path: Path) -> str | None:
    """What is wrong with the file, if anything."""
    if not path.exists():
        return f"{path.name} is missing"
    if not is_sealed(path):
        return f"{path.name} is cut short or does not come from a Checkpointer"
    total, chunk = xxhash.xxh3_128(), memoryview(bytearray(_CHUNK))
    with open(path, "rb") as file:
        size = path.stat().st_size - len(_BLANK)
        for at in range(0, size, _CHUNK):
            total.update(chunk[: file.readinto(chunk[: size - at])])
        total.update(_BLANK)
        if file.read() != total.hexdigest().encode():
            return f"{path.name} does not match its checksum"
    return None


def read(path: Path, name: str) -> bytes:
    """It raises ValueError unless `write` could have made the archive, and with that record."""
    size = path.stat().st_size
    try:
        with zipfile.ZipFile(path) as archive:
            for one in archive.infolist():  # Whoever reads one first allocates what it claims.
                is_inside = 0 <= one.header_offset <= size - one.file_size
                if one.compress_type or one.compress_size != one.file_size or not is_inside:
                    raise ValueError(f"{one.filename!r} is compressed, or lies outside the file")
            return archive.read(_ROOT + name)
    except (zipfile.BadZipFile, EOFError, KeyError, RuntimeError) as error:
        raise ValueError(str(error)) from None
