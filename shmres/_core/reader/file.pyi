from typing import Any

from numpy.typing import NDArray

def read_into(fd: int, array: NDArray[Any], offset: int) -> int | None: ...
