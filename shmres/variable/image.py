"""A shared object's value as it lies in a buffer.

    header | each part's offset and size | the pickle | the parts, each aligned

The parts are the memory that the pickle refers to. Numbers have 64 bits, and are little-endian.
"""

import pickle
import struct
from typing import Any

import numpy as np

from shmres._core.elements.plain import Memory
from shmres._core.variable.calls import Pin, VariableCore
from shmres.store.spec import damaged
from shmres.variable.layout import ALIGNMENT, aligned
from shmres.variable.versioned import SMALL_VALUE

FORMAT = 1
"""What the core has in place of the hash of a layout."""
HEADER = struct.Struct("<3Q")  # the count of parts, the pickle's bytes, the parts' bytes
_PLACE = struct.Struct("<2Q")


class Image:
    """What to write, and where. It views the value's memory, and copies none of it."""

    def __init__(self, pickled: bytes, parts: list[memoryview]) -> None:
        start = HEADER.size + _PLACE.size * len(parts)
        self.size = start + len(pickled)
        self.offsets, self.arrays = [start], [np.frombuffer(pickled, np.uint8)]
        places, known = [], {}
        for array in (np.frombuffer(part, np.uint8) for part in parts):
            # Each slice of an Arrow array brings all of that array's memory.
            if (memory := (array.ctypes.data, array.size)) not in known:
                known[memory] = aligned(self.size)
                self._add(known[memory], array)
            places.append(_PLACE.pack(known[memory], array.size))
        header = HEADER.pack(len(parts), len(pickled), sum(size for _, size in known))
        self.offsets.append(0)
        self.arrays.append(np.frombuffer(b"".join([header, *places]), np.uint8))

    def _add(self, offset: int, array: Any) -> None:
        # The gap too, or a checkpoint would have bytes of an older value there.
        self.offsets += [self.size, offset]
        self.arrays += [np.zeros(offset - self.size, np.uint8), array]
        self.size = offset + array.size


class Saved:
    """An image in a checkpoint, in the terms of a `Layout`."""

    hash, header = FORMAT, np.empty(0, np.uint8)

    def __init__(self, size: int) -> None:
        self.size, self.ranges = size, [(0, size)]


def sizes(core: VariableCore) -> dict[str, int]:
    _, pickle_bytes, shared_bytes = HEADER.unpack(core.peek(HEADER.size))
    return {"shared_bytes": shared_bytes, "pickle_bytes": pickle_bytes}


def load(label: str, pin: Pin, kept: object) -> Any:
    """The value, on memory that no other sees. `kept` lives as long as any of its arrays."""
    data = memoryview(pin)
    if pin.layout != FORMAT or len(data) < HEADER.size:
        raise damaged(label)
    count, pickle_bytes, _ = HEADER.unpack_from(data)
    start = HEADER.size + _PLACE.size * count
    if start + pickle_bytes > len(data):
        raise damaged(label)
    own = _own_memory(pin, len(data), kept)
    parts = [own[at : at + size] for at, size in _PLACE.iter_unpack(data[HEADER.size : start])]
    try:
        return pickle.loads(data[start : start + pickle_bytes], buffers=parts)
    except Exception as error:
        error.add_note(f"The value failed to unpickle in this process, and is still in {label}.")
        raise


def _own_memory(pin: Pin, size: int, kept: object) -> memoryview:
    if size > SMALL_VALUE:
        array = np.frombuffer(pin.unshared(), np.uint8)
    else:
        room = np.empty(size + ALIGNMENT, np.uint8)
        array = room[-room.ctypes.data % ALIGNMENT :][:size]
        array[:] = memoryview(pin)
    return memoryview(Memory(array.ctypes.data, size, (array, kept)))
