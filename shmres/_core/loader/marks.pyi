from typing import Any

from numpy.typing import NDArray

def mark(marks: NDArray[Any], positions: NDArray[Any]) -> list[int]: ...
