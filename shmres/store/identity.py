"""A resource's identity, and the name of its file in /dev/shm."""

import hashlib
import os
import re
import uuid
from typing import NamedTuple, Self

import msgpack

from shmres.errors import InvalidArgumentError
from shmres.store.handle import ResourceHandle

DIRECTORY = "/dev/shm"
MAX_NAME_BYTES = 255
_PRIVATE = re.compile("_[0-9a-f]{32}")


class Identity(NamedTuple):
    container: str
    name: str

    @classmethod
    def existing(cls, container: str, name: str) -> Self:
        """The identity to look for, which may be a private one."""
        return cls(resolve_container(container), _checked("shared_name", name))

    @classmethod
    def declared(cls, container: str, shared_name: str) -> Self:
        """The identity that a constructor's arguments stand for."""
        if shared_name in ("", ResourceHandle.ANONYMOUS_NAME):
            return cls.existing(container, f"_{uuid.uuid4().hex}")
        identity = cls.existing(container, shared_name)
        if shared_name.startswith("_"):
            raise InvalidArgumentError(
                f"shared_name {shared_name!r} starts with '_', which is reserved for private "
                f"resources; choose another name"
            )
        return identity

    @property
    def file_name(self) -> str:
        # Hashed, because the names are free text and longer than a file name can be.
        return file_prefix() + hashlib.sha256(msgpack.packb(self)).hexdigest()[:32]

    def label(self, kind: str) -> str:
        """How messages refer to the resource. Of a private name, enough to find it in `ls`."""
        if _PRIVATE.fullmatch(self.name):
            return f"{kind} '{self.name[:7]}...'"
        return f"{kind} {self.name!r} in container {self.container!r}"


def file_prefix() -> str:
    """What the files of this user and namespace start with, and those of no other."""
    if namespace := os.environ.get("SHMRES_NAMESPACE"):
        return f"shmres-{os.geteuid()}.{hashlib.sha256(os.fsencode(namespace)).hexdigest()[:16]}-"
    return f"shmres-{os.geteuid()}-"


def resolve_container(container: str) -> str:
    if container == "":
        container = os.environ.get("SHMRES_CONTAINER") or "localhost"
    return _checked("container", container)


def _checked(argument: str, text: str) -> str:
    try:
        size = len(str.encode(text))
    except (TypeError, UnicodeEncodeError):
        raise InvalidArgumentError(f"{argument} must be valid text, not {text!r}") from None
    if size > MAX_NAME_BYTES:
        raise InvalidArgumentError(
            f"{argument} {text[:40]!r}... has {size:,} bytes; the limit is {MAX_NAME_BYTES}"
        )
    return str(text)
