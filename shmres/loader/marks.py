"""A mark for each of a node's samples, as the text that a position keeps them in."""

import base64
import zlib

import numpy as np

from shmres.values.convert import Array


def as_text(marks: Array) -> str:
    return base64.b64encode(zlib.compress(np.packbits(marks).tobytes(), 1)).decode()


def from_text(text: str, count: int) -> Array:
    if not text:
        return np.zeros(count, np.uint8)
    bits = zlib.decompressobj().decompress(base64.b64decode(text), count // 8 + 2)
    if len(marks := np.unpackbits(np.frombuffer(bits, np.uint8))[:count]) != count:
        raise ValueError("its marks are cut short")
    return marks
