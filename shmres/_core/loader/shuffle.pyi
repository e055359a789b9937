from typing import Any

from numpy.typing import NDArray

def shuffle_part(order: NDArray[Any], bit_generator: Any, start: int, stop: int) -> None: ...
def turn_into_indices(
    positions: NDArray[Any], index_ends: NDArray[Any], position_ends: NDArray[Any]
) -> None: ...
