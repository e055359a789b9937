from typing import Any

from numpy.typing import NDArray

def shuffle_part(order: NDArray[Any], bit_generator: Any, start: int, stop: int) -> None: ...
