"""A fork of the parent that is kept as it was, so that late workers start as the first ones did.

It keeps a twin, and when either is killed the other forks a new one. A request brings a pipe, on
which the new worker writes its pid, and the template later writes its exit code.
"""

import contextlib
import gc
import multiprocessing.connection
import os
import pickle
import signal
import socket
import struct
import time
from collections.abc import Callable
from typing import Any, NoReturn

from shmres.workers import frames
from shmres.workers.child import Assignment, clear_up_after_the_parent
from shmres.workers.failures import WorkerLost
from shmres.workers.processes import Multiprocess, Process

Run = Callable[[Assignment], None]

_REPORT = struct.Struct("qq")
_PID, _ERRNO, _EXIT_CODE, _NOTHING = range(4)
_LOOK_EVERY = 0.2  # seconds
_TIME_TO_REPORT = _TIME_TO_DIE = 0.5
_ATTEMPTS = 10


class Template:
    def __init__(self, context: Any, run: Run) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._readiness, ready = multiprocessing.connection.Pipe(duplex=False)
        parent = Process(os.getpid())
        # It must never run the program's handlers, which may save a checkpoint.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            if not (pid := os.fork()):
                self.let_go()
                _Server(theirs, parent, context, run, mask).serve(ready)
        finally:
            theirs.close()
            ready.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._process = Process(pid)

    def has_made_its_twin(self) -> bool:
        """It waits for that. False if it was killed first."""
        with self._readiness:
            return bool(os.read(self._readiness.fileno(), 1))

    def start(self, assignment: Assignment) -> Process:
        request = pickle.dumps(assignment._replace(arenas=()))
        for _ in range(_ATTEMPTS):  # No pid comes if the server or its child is killed first.
            reports, theirs = multiprocessing.connection.Pipe(duplex=False)
            with theirs:
                fds = [theirs.fileno(), *(arena.fd for arena in assignment.arenas)]
                try:
                    socket.send_fds(self._socket, [request], fds)
                except ConnectionError:
                    raise WorkerLost(
                        "the processes that were kept to start another from have been killed too"
                    ) from None
            kind, number = _read(reports)
            if kind == _PID:
                return _Grandchild(number, reports)
            reports.close()
            if kind == _ERRNO:
                raise OSError(number, os.strerror(number))
        raise WorkerLost(f"{_ATTEMPTS} others died before they could start")

    def stop(self) -> None:
        """It leaves once its workers have."""
        self._socket.shutdown(socket.SHUT_RDWR)

    def close(self, deadline: float) -> None:
        self._process.wait(deadline)
        self._process.kill()
        self._process.reap()
        # A dying twin still holds the parent's resources, and would never remove them.
        self._process.wait_for_its_group(time.monotonic() + _TIME_TO_DIE)

    def let_go(self) -> None:
        self._socket.close()
        self._readiness.close()


class _Grandchild(Process):
    def __init__(self, pid: int, reports: Any) -> None:
        super().__init__(pid)
        self._reports = reports

    def reap(self) -> int | None:
        with self._reports:
            if not self._reports.poll(_TIME_TO_REPORT):
                return None
            kind, number = _read(self._reports)
            return number if kind == _EXIT_CODE else None

    def abandon(self) -> None:
        self._reports.close()


def _read(reports: Any) -> tuple[int, ...]:
    data = os.read(reports.fileno(), _REPORT.size)
    return _REPORT.unpack(data) if data else (_NOTHING, 0)


def _report(pipe: int, kind: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(pipe, _REPORT.pack(kind, number))
    os.close(pipe)


class _Server:
    def __init__(
        self, requests: socket.socket, parent: Process, context: Any, run: Run, mask: Any
    ) -> None:
        self._requests, self._parent, self._context, self._run = requests, parent, context, run
        self._mask, self._collects_garbage = mask, gc.isenabled()
        self._twin: Process | None = None
        self._workers: dict[Multiprocess, int] = {}  # each with the pipe for its exit code

    def serve(self, ready: Any) -> NoReturn:
        try:
            gc.disable()  # The finalizers of the parent's garbage are the parent's to run.
            os.setpgid(0, 0)
            self._requests.setblocking(False)  # The twin may take a request first.
            self._keep_a_twin()
            with ready, contextlib.suppress(BrokenPipeError):
                os.write(ready.fileno(), b"!")
            while self._parent.is_alive() and self._serve_one():
                self._report_deaths()
            self._wait_for_the_others()
            if not self._parent.is_alive():
                clear_up_after_the_parent()
        finally:
            os._exit(0)

    def _serve_one(self) -> bool:
        self._keep_a_twin()
        sentinels = [worker.sentinel for worker in self._workers]
        multiprocessing.connection.wait([self._requests, *sentinels], _LOOK_EVERY)
        try:
            request, fds, _, _ = socket.recv_fds(self._requests, 1 << 16, 3)
        except BlockingIOError:
            return True
        if request:
            self._start(pickle.loads(request), *fds)
        return bool(request)

    def _keep_a_twin(self) -> None:
        if self._twin and self._twin.is_alive():
            return
        if self._twin:
            self._twin.reap()
        self._twin, this = None, Process(os.getpid())
        with contextlib.suppress(OSError):  # It is tried again at the next look.
            if pid := os.fork():
                self._twin = Process(pid)
            else:
                self._twin = this
                self._forget_workers()

    def _forget_workers(self) -> None:
        while self._workers:
            os.close(self._workers.popitem()[1])

    def _start(self, assignment: Assignment, pipe: int, *arenas: int) -> None:
        assignment = assignment._replace(arenas=tuple(map(frames.Descriptor, arenas)))
        worker = self._context.Process(target=self._become, args=(assignment, pipe), daemon=True)
        try:
            for fd in (pipe, *arenas):
                os.set_inheritable(fd, False)
            self._workers[Multiprocess(worker)] = pipe
        except OSError as error:
            _report(pipe, _ERRNO, error.errno or 0)
        for fd in arenas:
            os.close(fd)

    def _become(self, assignment: Assignment, pipe: int) -> None:
        self._requests.close()
        self._forget_workers()
        _report(pipe, _PID, os.getpid())
        if self._collects_garbage:
            gc.enable()
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        self._run(assignment)

    def _report_deaths(self) -> None:
        for worker in [worker for worker in self._workers if not worker.is_alive()]:
            pipe, code = self._workers.pop(worker), worker.reap()
            _report(pipe, _NOTHING if code is None else _EXIT_CODE, code or 0)

    def _wait_for_the_others(self) -> None:
        """So that none is left for a container's first process to reap."""
        with contextlib.suppress(ChildProcessError):
            while self._parent.is_alive():
                if not os.waitpid(-1, os.WNOHANG)[0]:
                    time.sleep(0.0005)
