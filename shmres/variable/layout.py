"""Where a value's arrays lie in a buffer. Every buffer starts with a description of itself."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

import msgpack
import numpy as np

from shmres._core.variable.calls import Operation
from shmres.errors import InvalidArgumentError
from shmres.store.spec import damaged
from shmres.values.convert import Array
from shmres.values.value_type import ValueType

Entry = tuple[str | None, str, tuple[int, ...]]
"""An array's key (None if it is the whole value), type name and shape."""

LENGTH_BYTES = 8
ALIGNMENT = 64
_TINY_ARRAY = 256


def part_label(label: str, key: str | None) -> str:
    return label if key is None else f"{label}, array {key!r}"


def aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT


def _hash(description: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(description).digest()[:8]) | 1


class Layout:
    def __init__(self, label: str, entries: Sequence[Entry]) -> None:
        self.label, self.entries = label, tuple(entries)
        self.keys = [key for key, _, _ in entries]
        self.shapes = [shape for _, _, shape in entries]
        self.types = [
            ValueType(part_label(label, key), name, shape) for key, name, shape in entries
        ]
        self.is_dict = self.keys != [None]
        description = msgpack.packb(self.entries)
        header = len(description).to_bytes(LENGTH_BYTES, "little") + description
        self.header = np.frombuffer(header, np.uint8)
        self.hash = _hash(description)
        self.offsets, self.size = [], len(header)
        for kind in self.types:
            self.offsets.append(aligned(self.size))
            self.size = self.offsets[-1] + (kind.fixed_bytes or 0)
        self.ranges = [
            (offset, kind.fixed_bytes or 0)
            for offset, kind in zip(self.offsets, self.types, strict=True)
        ]
        self._places = [
            (shape, kind.dtype, *place)
            for shape, kind, place in zip(self.shapes, self.types, self.ranges, strict=True)
        ]

    @classmethod
    def parse(cls, label: str, buffer: Any, expected_hash: int) -> Self:
        """The layout at the start of a buffer."""
        data = memoryview(buffer)
        description = data[LENGTH_BYTES:][: int.from_bytes(data[:LENGTH_BYTES], "little")]
        if _hash(description) != expected_hash:
            raise damaged(label)
        return cls(label, msgpack.unpackb(description, use_list=False))

    def views(self, buffer: Any) -> list[Array]:
        return [np.ndarray(shape, dtype, buffer, start) for shape, dtype, start, _ in self._places]

    def views_and_tiny_copies(self, buffer: Any) -> list[Array]:
        """Like `views`, but a step count or a loss that is kept by itself holds no buffer."""
        data = memoryview(buffer)
        return [
            np.ndarray(shape, dtype, buffer, start)
            if size > _TINY_ARRAY
            else np.ndarray(shape, dtype, data[start : start + size].tobytes())
            for shape, dtype, start, size in self._places
        ]

    def join(self, parts: list[Any]) -> Any:
        return dict(zip(self.keys, parts, strict=True)) if self.is_dict else parts[0]

    def split(self, value: Any, what: str = "the value") -> list[Any]:
        """The parts of anything that has this structure, in order."""
        if isinstance(value, Mapping) != self.is_dict:
            wanted = "a dict of arrays" if self.is_dict else "one array"
            problem = f"must be {wanted}, not this {type(value).__name__}"
        elif not self.is_dict:
            return [value]
        elif value.keys() == set(self.keys):
            return [value[key] for key in self.keys]
        else:
            lacking = [key for key in self.keys if key not in value]
            extra = [key for key in value if key not in self.keys]
            faults = {"lacks the keys": lacking, "has the extra keys": extra}
            problem = " and ".join(f"{fault} {keys[:10]}" for fault, keys in faults.items() if keys)
        raise InvalidArgumentError(f"{what} {problem} [{self.label}]")

    def operations(self, name: str) -> list[Operation]:
        operations = [Operation(kind.type_name, name) for kind in self.types]
        for kind, operation in zip(self.types, operations, strict=True):
            if not operation:
                raise kind.refusal(f"{kind.dtype} has no {name!r}; only assign or update it")
        return operations
