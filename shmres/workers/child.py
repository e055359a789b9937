"""A worker's life: take a message, answer it, until the parent stops it or dies."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from shmres._core.arena.borrower import Borrower, Frame
from shmres._core.arena.lender import Lender
from shmres._core.workers.board import outlive
from shmres.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    NotFoundError,
    OutOfRangeError,
)
from shmres.kinds import attach
from shmres.store.access import detach_quietly, segment_of
from shmres.store.attachment import release_all
from shmres.store.handle import ResourceHandle
from shmres.store.segment_file import sweep
from shmres.workers import frames, signals, stacks
from shmres.workers.board import IS_STOPPED, PARENT, Board
from shmres.workers.failures import Failure

_PARENT_HAS_CLOSED = (OutOfRangeError, CancelledError, NotFoundError, FailedPreconditionError)
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
IDLE_AFTER = 1.0  # seconds without a message, after which spare memory is given back


class Assignment(NamedTuple):
    """Resources go by handle under every start method, so that a worker holds only its own."""

    slot: int
    spares: frames.Spares
    signals: tuple[int, ...]
    """Those that the parent handles."""
    board: ResourceHandle
    messages: ResourceHandle
    replies: ResourceHandle
    arenas: tuple[frames.Descriptor, ...]
    """Of the messages, and of the replies."""


class Child(NamedTuple):
    """What a service is told of the worker that it runs in."""

    slot: int
    board: Board
    is_process: bool
    allocate: Callable[[int], Any]
    """Memory in which an array can be sent without a copy, or None if any will do."""


class Server(Protocol):
    """What a worker does. It is made in the worker, once."""

    def answer(self, message: Frame) -> frames.Pickled:
        """Nothing else should refer to the reply's arrays, or they are copied."""

    def failure(self, error: Exception) -> Failure:
        """The reply, if `answer` has raised or its result could not be sent."""

    def note(self) -> Any:
        """What goes with either, or None."""

    def close(self) -> None: ...


Service = Callable[[Child], Server]


def run_process(get_service: Callable[[], Service], assignment: Assignment) -> None:
    _settle_in(assignment.signals)
    try:
        _serve(get_service, assignment, is_process=True)
    finally:
        # The program's own children end now, or multiprocessing would wait for them.
        signal.signal(signal.SIGTERM, signals.ignore)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(os.getpid(), signal.SIGTERM)


def run_thread(get_service: Callable[[], Service], assignment: Assignment) -> None:
    _serve(get_service, assignment, is_process=False)


def _serve(get_service: Callable[[], Service], assignment: Assignment, *, is_process: bool) -> None:
    slot, spares, _, *handles, (inward, outward) = assignment
    borrower = Borrower(frames.open_arena(inward), spares, copies_on_write=True)
    lender = Lender(frames.open_arena(outward), spares)
    try:
        board, messages, replies = map(attach, handles)
    except NotFoundError:
        return
    if is_process:
        threading.Thread(target=_leave_with_the_parent, args=(board,), daemon=True).start()
        stacks.keep_writing(board, slot)
    server = get_service()(Child(slot, board, is_process, lender.allocate))
    try:
        while True:
            try:
                frame = messages.dequeue(timeout=IDLE_AFTER)
            except DeadlineExceededError:
                lender.free_spares()
                continue
            if board.cells[IS_STOPPED]:
                return
            note, message = None, borrower.receive(frame)
            try:
                reply = server.answer(message)
                frame = lender.frame(slot, frames.dumps_note(note := server.note()), *reply)
            except Exception as error:
                reply = frames.dumps(server.failure(error))
                frame = lender.frame(slot, frames.dumps_note(note or server.note()), *reply)
            # Commit. Killed before: the message is still owed. After: its reply is whole.
            replies.enqueue(frame)
            del message  # Until now its blocks were kept, for another worker to be sent.
    except _PARENT_HAS_CLOSED:
        pass
    finally:
        server.close()
        for queue in (messages, replies):
            detach_quietly(queue)


def _settle_in(handled: tuple[int, ...]) -> None:
    # In a group of its own, its children can be found and ended even after it has been killed.
    os.setpgid(0, 0)
    for number in (signal.SIGTTIN, signal.SIGTTOU):  # or touching the terminal would stop them
        signal.signal(number, signal.SIG_IGN)
    signals.leave_to_the_parent(handled)
    _keep_freed_memory()
    multiprocessing.current_process().daemon = False  # so that it may start processes
    warnings.filterwarnings("ignore", ".*nothing ever dequeued")
    with contextlib.suppress(OSError):  # A worker that is sent a message waits for a free core,
        if os.sched_getscheduler(0) == os.SCHED_OTHER:  # instead of taking the parent's.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _keep_freed_memory() -> None:
    """Or each batch faults in its samples' memory anew. These are the most that glibc would
    raise its thresholds to by itself."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if not is_tuned and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 64 << 20)


def _leave_with_the_parent(board: Board) -> None:
    with contextlib.suppress(FailedPreconditionError):  # This process is leaving by itself.
        outlive(segment_of(board), board.cells[PARENT])
        try:
            clear_up_after_the_parent()
        finally:
            os.kill(os.getpid(), signal.SIGALRM)  # which `outlive` has set to end our group


def clear_up_after_the_parent() -> None:
    """Remove what only it and this process held."""
    release_all()
    sweep()
