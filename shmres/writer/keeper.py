"""The trainer's side: it claims the folder, and keeps a writer alive for as long as it lives."""

import contextlib
import fcntl
import functools
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import BinaryIO

from shmres.checkpoint.files import explained
from shmres.errors import FailedPreconditionError
from shmres.workers import frames, signals
from shmres.workers.board import size_for
from shmres.workers.failures import WorkerLost
from shmres.workers.processes import fate
from shmres.writer.folder import Folder
from shmres.writer.slots import (
    COPIES,
    ERRNO,
    FAILED_STEP,
    FAILURES,
    HAS_ENDED,
    IS_ENDING,
    LATEST,
    TRIED,
    Slots,
)

_POLL = 0.001
_TIME_TO_DIE = 2.0  # seconds, for a job that was killed just now
_MOST_DEATHS = 10  # with nothing saved or written in between
# Not a fork, which would hold on to the trainer's memory and its sockets.
_PROGRAM = """import json, sys
sys.path[:], arguments = json.loads(sys.argv[2])
from shmres.writer.process import run
run(**arguments)"""


def claim(folder: Folder) -> BinaryIO:
    """For a job's first rank: refuse a live job, and see a dead one's writers out."""
    folder.make()
    deadline = time.monotonic() + _TIME_TO_DIE
    with folder.lock("claim", fcntl.LOCK_EX):
        while True:
            with contextlib.suppress(BlockingIOError):
                folder.lock("job", fcntl.LOCK_EX | fcntl.LOCK_NB).close()
                break
            if time.monotonic() > deadline:
                raise FailedPreconditionError(
                    f"another job is saving in {folder.path}; end it or use another folder. If it "
                    f"is a rank of this job, call init_process_group() first"
                )
            time.sleep(10 * _POLL)
        await_writers(folder)
        folder.recover()
        return folder.lock("job", fcntl.LOCK_SH)


def await_writers(folder: Folder) -> None:
    folder.lock("writers", fcntl.LOCK_EX).close()


def new_slots() -> Slots:
    """It is here so that a writer need not import numpy."""
    files = [frames.memory_file(title).fd for title in ["cells", *["saves"] * COPIES]]
    os.ftruncate(files[0], size_for(COPIES))
    return Slots(files)


class Keeper:
    def __init__(self, folder: Folder) -> None:
        """Once the folder is claimed."""
        self.folder = folder
        self._failures_told = 0
        self._lost: str | None = None
        with contextlib.ExitStack() as held:
            held.enter_context(folder.lock("job", fcntl.LOCK_SH))
            self._lock = held.enter_context(folder.lock("writers", fcntl.LOCK_SH))
            self.slots = held.enter_context(contextlib.closing(new_slots()))
            self._bell = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
            for end in self._bell:
                held.callback(os.close, end)
            self._signals = signals.handled_here()
            self._begin_watching()
            self._held = held.pop_all()

    @property
    def is_open(self) -> bool:
        return bool(self.slots.files)

    @property
    def is_ending(self) -> bool:
        return bool(self.slots.cells[IS_ENDING])

    def ring(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._bell[1], b"!")

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Or until a signal handler has closed it. Polling leaves such a handler free to save."""
        while self.is_open and not condition():
            self._raise_if_lost()
            time.sleep(_POLL)

    def raise_failure(self) -> None:
        """Each is raised once."""
        self._raise_if_lost()
        cells = self.slots.cells
        told, self._failures_told = self._failures_told, cells[FAILURES]
        if count := self._failures_told - told:
            others = f" (nor could {count - 1} before it)" * (count > 1)
            what = f"step {cells[FAILED_STEP]} could not be written to {self.folder.path}{others}"
            with explained(what):
                raise OSError(cells[ERRNO], os.strerror(cells[ERRNO]))

    def close(self) -> None:
        """Once the writer has written what it holds."""
        if self.is_open:
            if not self._watcher.is_alive() and self._lost:
                self._begin_watching()
            self.slots.cells[IS_ENDING] = 1
            self.ring()
            # The garbage collector may call this in the watcher's own thread.
            if self._watcher is threading.current_thread():
                return
            self.wait_until(lambda: not (self._watcher.is_alive() or self._lost))
            self.let_go()

    def let_go(self) -> None:
        self._held.close()

    def _raise_if_lost(self) -> None:
        if self._lost and not self._watcher.is_alive():
            lost = self._lost
            if self.is_ending:
                self._lost = None
                self.let_go()
            else:
                self._begin_watching()
            raise WorkerLost(f"the writer of {self.folder.path} {lost}, so steps may be unwritten")

    def _begin_watching(self) -> None:
        self._lost = None
        self._watcher = threading.Thread(target=self._watch, args=(self._start(),), daemon=True)
        self._watcher.start()

    def _watch(self, process: "subprocess.Popen[bytes]") -> None:
        """A dead writer is replaced at once, since the trainer may be next."""
        cells, deaths, progress = self.slots.cells, 0, None
        while True:
            code = process.wait()
            if cells[HAS_ENDED]:
                return
            earlier, progress = progress, (cells[LATEST], cells[TRIED])
            deaths = deaths + 1 if progress == earlier else 1
            if deaths == _MOST_DEATHS:
                self._lost = f"died {deaths} times in a row; the last {fate(process.pid, code)}"
                return
            try:
                process = self._start()
            except OSError as error:
                self._lost = f"died, and another could not be started ({error})"
                return

    def _start(self) -> "subprocess.Popen[bytes]":
        arguments = self.folder._asdict() | {
            "path": str(self.folder.path),
            "trainer": os.getpid(),
            "signals": self._signals,
            "files": self.slots.files,
            "bell": self._bell[0],
        }
        given = json.dumps([list(map(str, sys.path)), arguments])
        with _no_forks():
            return subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, "shmres-writer", given],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=(*self.slots.files, self._bell[0], self._lock.fileno()),
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
            )


@functools.cache
def _no_forks() -> "threading.RLock":
    """A fork in the midst of `Popen` would keep open a pipe that `Popen` reads to its end."""
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock
