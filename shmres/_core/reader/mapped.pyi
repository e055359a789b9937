from typing import Any

from numpy.typing import NDArray

class MappedFiles:
    def __init__(self, files: list[tuple[int, int, int]], framing: tuple[int, ...]) -> None: ...
    def gather(self, indices: NDArray[Any], rows: NDArray[Any], changed: list[int]) -> bool: ...
