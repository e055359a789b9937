"""The one copy, shared among threads."""

import contextlib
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
    helpers, left = [], set(range(0, end, share))

    def fill(start: int) -> None:
        gather(into, pieces, start, start + share)
        left.discard(start)

    try:
        with contextlib.suppress(RuntimeError):  # Python starts none while it exits.
            for start in range(share, end, share):
                (helper := threading.Thread(target=fill, args=(start,))).start()
                helpers.append(helper)
        fill(0)
    finally:
        for helper in helpers:
            helper.join()
    for start in sorted(left):  # Its thread failed, or never began.
        fill(start)
