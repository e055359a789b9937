"""Watching and ending one worker, whoever its parent is."""

import contextlib
import os
import signal
import threading
import time
from typing import Any

_POLL = 0.0005


class Process:
    """It is watched through /proc. multiprocessing takes the dead for alive if SIGCHLD is ignored
    or a child of theirs lives, and the living for dead once their fork server has gone."""

    def __init__(self, pid: int) -> None:
        self.pid, self._born = pid, _look_up(pid)[1]

    def is_alive(self) -> bool:
        is_running, born = _look_up(self.pid)
        return is_running and born == self._born

    def wait(self, deadline: float) -> None:
        while self.is_alive() and time.monotonic() < deadline:
            time.sleep(_POLL)

    def wait_for_its_group(self, deadline: float) -> None:
        """Once it has been killed and reaped."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            while time.monotonic() < deadline:
                os.killpg(self.pid, 0)
                time.sleep(_POLL)

    def kill(self) -> None:
        """With its process group, which has its children even after its own death."""
        born = _look_up(self.pid)[1]
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if born and born == self._born:
                os.kill(self.pid, signal.SIGKILL)
            if born in (0, self._born):  # Else its number is another's by now.
                os.killpg(self.pid, signal.SIGKILL)

    def reap(self) -> int | None:
        """Once it is dead: its exit code, if that can be known."""
        with contextlib.suppress(ChildProcessError):
            return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return None

    def abandon(self) -> None:
        """In place of `reap`, if it is killed but cannot die yet, as on a mount that stalls."""


class Multiprocess(Process):
    def __init__(self, process: Any) -> None:
        process.start()
        super().__init__(process.pid)
        self._process, self.sentinel = process, process.sentinel

    def reap(self) -> int | None:
        self._process.join()
        code: int | None = self._process.exitcode  # None if SIGCHLD is ignored
        self.abandon()
        return code

    def abandon(self) -> None:
        if self._process.exitcode is None:  # It would stay among the children that exit awaits.
            self._process._popen.returncode = 0
            self._process.join()
        self._process = None


class Thread(Process):
    """It stands in for a process where none is wanted. It cannot be killed."""

    def __init__(self, thread: threading.Thread) -> None:
        thread.start()
        self.pid, self._thread = 0, thread

    def is_alive(self) -> bool:
        return self._thread.is_alive() and self._thread is not threading.current_thread()

    def kill(self) -> None:
        pass

    def reap(self) -> None:
        pass


def fate(pid: int, code: int | None) -> str:
    """For a sentence about a worker that has died."""
    if code is None:
        return "ended"
    if code < 0:
        return f"(pid {pid}) was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"(pid {pid}) exited with status {code}"


def _look_up(pid: int) -> tuple[bool, int]:
    """Whether it runs, and when it was born; or 0 if there is no such process."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(1024).rpartition(b")")[2].split(None, 20)
    except (FileNotFoundError, ProcessLookupError):
        return False, 0
    return fields[0] not in b"ZX", int(fields[19])
