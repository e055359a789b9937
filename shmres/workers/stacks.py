"""Where a worker is stuck, written into the file of its board for others to read.

A thread of the worker's writes it down once a step has lasted a while. If C code holds the GIL that
thread cannot run, and the parent asks faulthandler instead, by a signal. That is the last resort,
since a signal can cut a system call short.
"""

import _thread
import contextlib
import faulthandler
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from shmres.store.access import segment_of
from shmres.workers.board import SINCE, STACK_OF, Board

_ROOM = 32 << 10  # bytes for each worker, which take memory only once they are written
_A_WHILE = 0.5  # seconds
_TIME_TO_WRITE = 0.1
_WRITE, _WRITE_AND_DIE = signal.SIGURG, signal.SIGRTMAX - 1
_OUR_CALLERS = tuple(f'File "{Path(__file__).parents[1] / name}/' for name in ("loader", "pool"))
_OUR_CALLERS += (f'File "{Path(__file__).parent}/',)


def keep_writing(board: Board, slot: int) -> None:
    """In a worker's main thread."""
    fd = os.open(f"/proc/self/fd/{segment_of(board).fd}", os.O_WRONLY)
    os.lseek(fd, offset := _offset(board, slot), os.SEEK_SET)
    faulthandler.register(_WRITE, fd, all_threads=False)
    faulthandler.register(_WRITE_AND_DIE, fd, all_threads=False, chain=True)
    _thread.start_new_thread(_write_long_steps, (board, slot, fd, offset, threading.get_ident()))


def read(board: Board, slot: int) -> list[str]:
    """The calls of the step in hand, the innermost first; or none, if they are not known."""
    row = board.rows[slot]
    return _written(board, slot) if row[SINCE] and row[STACK_OF] == row[SINCE] else []


def demand(board: Board, slot: int, pid: int, *, is_doomed: bool) -> list[str]:
    """A doomed worker dies of the signal, so it cannot go on from a call that was cut short."""
    if calls := read(board, slot):
        return calls
    since = board.rows[slot][SINCE]
    with contextlib.suppress(OSError):  # /dev/shm is full, or the worker has died.
        os.pwrite(segment_of(board).fd, bytes(_ROOM), _offset(board, slot))
        os.kill(pid, _WRITE_AND_DIE if is_doomed else _WRITE)
        time.sleep(_TIME_TO_WRITE)
        board.rows[slot][STACK_OF] = since
        return _written(board, slot)
    return []


def as_text(calls: list[str]) -> str:
    """For the end of a message."""
    heading = ["\nIt was stuck here (most recent call last):"] if calls else []
    return "\n  ".join([*heading, *reversed(calls)])


def of_the_busy(board: Board) -> list[dict[str, Any]]:
    return [
        {"worker": slot, "seconds": seconds, "line": _line_of(read(board, slot))}
        for slot in range(len(board.rows))
        if (seconds := board.seconds_in_hand(slot))
    ]


def _line_of(calls: list[str]) -> str | None:
    """The innermost that is the program's own, if any is."""
    own = (call for call in calls if "/lib/python" not in call)
    return next(itertools.chain(own, calls), None)


def _offset(board: Board, slot: int) -> int:
    return board.end_of_rows + slot * _ROOM


def _written(board: Board, slot: int) -> list[str]:
    data = os.pread(segment_of(board).fd, _ROOM, _offset(board, slot)).partition(b"\0")[0]
    lines = [line.strip() for line in data.decode(errors="replace").splitlines()]
    calls = [line for line in lines if line.startswith("File ")]
    return list(itertools.takewhile(lambda call: not call.startswith(_OUR_CALLERS), calls))


def _write_long_steps(board: Board, slot: int, fd: int, offset: int, thread: int) -> None:
    row = board.rows[slot]
    while True:
        since = row[SINCE]
        time.sleep(_A_WHILE)
        os.lseek(fd, offset, os.SEEK_SET)  # for faulthandler, should it have written
        if since and row[SINCE] == since:
            text = "".join(
                f'File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n'
                for frame, line in traceback.walk_stack(sys._current_frames()[thread])
            )
            with contextlib.suppress(OSError):  # /dev/shm is full.
                os.pwrite(fd, text.encode(errors="replace")[: _ROOM - 1] + b"\0", offset)
                row[STACK_OF] = since
