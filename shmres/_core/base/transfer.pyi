from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

BLOCK: int

def start_writeback(fd: int, offset: int, size: int) -> None: ...

class Meter:
    done: int
    total: int

class Sink:
    def __init__(self, fd: int, meter: Meter) -> None: ...
    def write(self, data: bytes | NDArray[np.uint8]) -> None: ...
    def flush(self) -> int: ...

class Source:
    def __init__(self, read_into: Callable[[memoryview], None], size: int) -> None: ...
    @property
    def left(self) -> int: ...
