from collections.abc import Iterable
from typing import Any

from shmres._core.base.segment import Segment
from shmres._core.base.transfer import Source

def build(segment: Segment, schema: Any, items: Iterable[Any]) -> None: ...
def load(segment: Segment, source: Source, count: int) -> None: ...
