"""A reader's position, and its serialized form."""

import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import msgpack

from shmres.errors import DataLossError, InvalidArgumentError
from shmres.reader.files import Files
from shmres.store.arguments import check_counts

_FORMAT = 2  # Format 1 has no "contents".


class Position(NamedTuple):
    file: int = 0
    record: int = 0
    produced: int = 0
    completed: int = 0

    @classmethod
    def checked(cls, stored: Iterable[Any]) -> Self:
        """Each count leaves room to go on counting."""
        position = cls(*stored)
        check_counts(*position, bits=63)
        return position


def serialize(files: Files, position: Position) -> bytes:
    body = msgpack.packb(
        {"files": files.fingerprint(), "contents": files.contents(), "position": position}
    )
    return msgpack.packb({"format": _FORMAT, "body": body, "crc32": zlib.crc32(body)})


def parse(files: Files, state: bytes) -> Position:
    damaged = DataLossError(f"the state is damaged, or not from serialize_state() [{files.label}]")
    try:
        envelope = msgpack.unpackb(state)
        version = envelope["format"]
        if type(version) is not int or version < 1:
            raise damaged
        if version <= _FORMAT:
            if zlib.crc32(envelope["body"]) != envelope["crc32"]:
                raise damaged
            body = msgpack.unpackb(envelope["body"])
            fingerprint, position = body["files"], Position.checked(body["position"])
            contents = body.get("contents")
            if not isinstance(contents, bytes | None):
                raise damaged
    except (KeyError, TypeError, ValueError):
        raise damaged from None
    if version > _FORMAT:
        raise InvalidArgumentError(
            f"the state has format {version!r}, and this release of shmres reads "
            f"formats up to {_FORMAT}; upgrade shmres [{files.label}]"
        )
    if fingerprint != files.fingerprint():
        raise InvalidArgumentError(
            "the state is from a reader with other file names, file sizes or "
            f"record layout; restore it into a reader like that one [{files.label}]"
        )
    files.check_contents(contents, "the state")
    return position
