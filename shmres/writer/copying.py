"""The one copy, shared among threads."""

import mmap
import threading
from collections.abc import Sequence

from shmres._core.writer.copying import gather

_BYTES_FOR_A_THREAD = 16 << 20
_MOST_THREADS = 8


def copy(into: mmap.mmap, pieces: Sequence[tuple[int, int, int]], threads: int) -> None:
    """Each piece is an offset, an address and a size. They are in order."""
    end = pieces[-1][0] + pieces[-1][2] if pieces else 0
    share = end // min(threads, _MOST_THREADS, end // _BYTES_FOR_A_THREAD + 1) + 1
    helpers = []
    try:
        for start in range(share, end, share):
            helper = threading.Thread(target=gather, args=(into, pieces, start, start + share))
            try:
                helper.start()
                helpers.append(helper)
            except RuntimeError:  # Python starts none while it exits.
                gather(into, pieces, start, start + share)
        gather(into, pieces, 0, share)
    finally:
        for helper in helpers:
            helper.join()
