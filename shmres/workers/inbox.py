"""The parent's end of its workers' replies."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any

from shmres._core.arena.borrower import Borrower, Frame, sender_of
from shmres.errors import DeadlineExceededError, ShmresError
from shmres.queue import FIFOQueue
from shmres.store.access import detach_quietly
from shmres.values import pickling
from shmres.workers.failures import Failure

Arrival = tuple[int, Any]
"""A worker's slot, and its frame; or None, once all that a dead worker sent has come."""
Prepare = Callable[[Any], Any]

_NOTICE = 4  # bytes, fewer than any frame has


class Inbox:
    def __init__(self, name: str) -> None:
        # Unbounded, so that a sender never waits; the parent limits what it asks for.
        self.queue = FIFOQueue(None, bytes, shared_name=name)
        self.borrowers: dict[int, Borrower] = {}
        self._thread: threading.Thread | None = None
        self._prepared: queue.SimpleQueue[Arrival | Exception] = queue.SimpleQueue()
        self._prepared_count, self._counting = 0, threading.RLock()

    def prepare_ahead(self, make_prepare: Callable[[], Prepare]) -> None:
        """From now on a thread opens each reply as it comes, and puts it through a function."""
        self._thread = threading.Thread(target=self._prepare_all, args=(make_prepare,), daemon=True)
        self._thread.start()

    def receive(self, timeout: float) -> Arrival | None:
        try:
            if self._thread is None:
                return self._next(timeout)
            arrival = self._prepared.get(timeout=timeout)
        except (DeadlineExceededError, queue.Empty):
            return None
        if isinstance(arrival, Exception):
            self._prepared.put(arrival)
            raise arrival
        return arrival

    def taken(self) -> int:
        """How many have left the inbox."""
        if self._thread:
            with self._counting:
                return self._prepared_count - self._prepared.qsize()
        count: int = self.queue.stats()["dequeued"]
        return count

    def post_death(self, slot: int) -> None:
        self.queue.enqueue(slot.to_bytes(_NOTICE))

    def stop(self) -> None:
        if self._thread not in (None, threading.current_thread()):
            with contextlib.suppress(ShmresError):  # Someone else has destroyed it.
                self.queue.close()
            self._thread.join()
        self.queue.destroy()

    def let_go(self) -> None:
        detach_quietly(self.queue)
        self._prepared = queue.SimpleQueue()
        for borrower in self.borrowers.values():
            borrower.close()

    def _next(self, timeout: float | None) -> Arrival:
        frame = self.queue.dequeue(timeout=timeout)
        if len(frame) == _NOTICE:
            return int.from_bytes(frame), None
        slot = sender_of(frame)
        return slot, self.borrowers[slot].receive(frame)

    def _prepare_all(self, make_prepare: Callable[[], Prepare]) -> None:
        try:
            prepare = make_prepare()
            while True:
                slot, frame = self._next(None)
                arrival = slot, frame and _Prepared(frame, prepare)
                with self._counting:
                    self._prepared.put(arrival)
                    self._prepared_count += 1
                del frame, arrival
        except Exception as error:
            self._prepared.put(error)


class _Prepared:
    """A frame that has been opened already."""

    def __init__(self, frame: Frame, prepare: Prepare) -> None:
        self.note, self._size = frame.note, frame.size()
        self._error: Exception | None = None
        try:
            value = frame.open(pickling.loads)
            self._value = value if isinstance(value, Failure) else prepare(value)
        except Exception as error:
            self._error = error

    def size(self) -> int:
        return self._size

    def open(self, loads: object) -> Any:
        if self._error:
            raise self._error
        return self._value
