from typing import Any

from numpy.typing import NDArray

from shmres._core.base.segment import Segment

def claim(marks: NDArray[Any], positions: NDArray[Any]) -> list[int]: ...
def outlive(segment: Segment, member: int) -> None: ...
