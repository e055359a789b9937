from typing import Any

from numpy.typing import NDArray

def claim(marks: NDArray[Any], positions: NDArray[Any]) -> list[int]: ...
