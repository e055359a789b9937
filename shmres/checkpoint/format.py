"""A checkpoint's framing: a header, each resource's data, then the manifest. All is checksummed."""

import os
import struct
from typing import Any, BinaryIO, NamedTuple

import msgpack
from xxhash import xxh3_64_intdigest as checksum

from shmres.errors import DataLossError, InvalidArgumentError
from shmres.store.spec import Settings

FIRST_FORMAT, LAST_FORMAT = 1, 2  # They are read alike.
_MAGIC = b"\x89shmckp\n"
# The same in every format, so that any release can tell a newer file from a damaged one.
_FIELDS = struct.Struct("<8s4Q16x")  # magic, format; the manifest's offset, length and checksum
HEADER_BYTES = _FIELDS.size + 8


class Entry(NamedTuple):
    """One resource in the manifest."""

    key: str
    kind: str
    container: str
    shared_name: str
    attributes: Settings
    state: Settings
    offset: int
    length: int
    checksum: int


def write_manifest(file: BinaryIO, entries: list[Entry]) -> None:
    """Complete a file that holds room for the header, and then the entries' data."""
    resources = [entry._asdict() for entry in entries]
    manifest = msgpack.packb({"resources": resources}, unicode_errors="surrogatepass")
    offset = file.seek(0, os.SEEK_END)
    file.write(manifest)
    fields = _FIELDS.pack(_MAGIC, LAST_FORMAT, offset, len(manifest), checksum(manifest))
    file.seek(0)
    file.write(fields + _checksum_bytes(fields))


def starts_as_checkpoint(file: BinaryIO) -> bool:
    """True too of one that is cut short, even to nothing."""
    return _MAGIC.startswith(file.read(len(_MAGIC)))


def read_manifest(file: BinaryIO, label: str) -> list[Entry]:
    if not starts_as_checkpoint(file):
        raise DataLossError(f"{label} is damaged, or was not written by shmres.save")
    file.seek(0)
    header = file.read(HEADER_BYTES)
    fields, seal = header[: _FIELDS.size], header[_FIELDS.size :]
    if seal != _checksum_bytes(fields):
        raise damaged(label, "its header is cut short or changed")
    _, version, offset, length, expected = _FIELDS.unpack(fields)
    if not FIRST_FORMAT <= version <= LAST_FORMAT:
        raise InvalidArgumentError(
            f"{label} has format {version}, and this release of shmres reads up to format "
            f"{LAST_FORMAT}; upgrade shmres"
        )
    if (size := file.seek(0, os.SEEK_END)) != offset + length:
        raise damaged(label, f"it has {size:,} bytes, and was written with {offset + length:,}")
    file.seek(offset)
    if checksum(manifest := file.read(length)) != expected:
        raise damaged(label, "its manifest fails the checksum")
    try:
        plain = msgpack.unpackb(manifest, use_list=False, unicode_errors="surrogatepass")
        return [_checked(resource, offset) for resource in plain["resources"]]
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(label, f"its manifest is malformed ({error!r})") from None


def read_block(fd: int, block: memoryview, offset: int) -> bytes:
    """Fill `block`, and return its checksum. That of an entry's data is the checksum of these."""
    if os.preadv(fd, [block], offset) != len(block):
        raise ValueError("the file was cut short while it was being read")
    return _checksum_bytes(block)


def damaged(label: str, how: str) -> DataLossError:
    return DataLossError(f"{label} is damaged: {how}; nothing was restored, so use an earlier one")


def _checksum_bytes(data: bytes | memoryview) -> bytes:
    return checksum(data).to_bytes(8, "little")


def _checked(resource: Any, end: int) -> Entry:
    entry = Entry(**resource)
    if [type(field) for field in entry] != [str, str, str, str, dict, dict, int, int, int]:
        raise TypeError("a field has the wrong type")
    if not HEADER_BYTES <= entry.offset <= entry.offset + entry.length <= end:
        raise ValueError("data lies outside the file")
    return entry
