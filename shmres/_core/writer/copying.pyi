from collections.abc import Sequence
from mmap import mmap

def gather(into: mmap, pieces: Sequence[tuple[int, int, int]], start: int, end: int) -> None: ...
