"""The trainer's end of its workers' replies."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any

from shmres._core.loader.reader import ArenaReader, Parcel, sender_of
from shmres.errors import DeadlineExceededError, ShmresError
from shmres.loader.bookmark import Reply
from shmres.queue import FIFOQueue
from shmres.store.access import detach_quietly
from shmres.values import pickling

Letter = tuple[int, Any]
"""A worker's slot, and its Parcel; or None, once all that a dead worker sent has come."""

_NOTICE = 4  # bytes, fewer than any frame has


class Inbox:
    def __init__(self) -> None:
        # Unbounded, so that a sender never waits; the trainer limits what it asks for.
        self.queue = FIFOQueue(None, bytes)
        self.arenas: dict[int, ArenaReader] = {}

    def receive(self, timeout: float | None) -> Letter | None:
        try:
            frame = self.queue.dequeue(timeout=timeout)
        except DeadlineExceededError:
            return None
        if len(frame) == _NOTICE:
            return int.from_bytes(frame), None
        slot = sender_of(frame)
        return slot, self.arenas[slot].receive(frame)

    def taken(self) -> int:
        """How many letters have left the inbox."""
        count: int = self.queue.stats()["dequeued"]
        return count

    def post_death(self, slot: int) -> None:
        self.queue.enqueue(slot.to_bytes(_NOTICE))

    def stop(self) -> None:
        self.queue.destroy()

    def let_go(self) -> None:
        detach_quietly(self.queue)
        for arena in self.arenas.values():
            arena.close()


class PinningInbox(Inbox):
    """A thread pins each batch as it arrives, ahead of the trainer."""

    def __init__(self, pinning: Callable[[bool], Callable[[Any], Any]]) -> None:
        super().__init__()
        self._letters: queue.SimpleQueue[Letter | Exception] = queue.SimpleQueue()
        self._put = 0
        self._thread = threading.Thread(target=self._pin_all, args=(pinning,), daemon=True)
        self._thread.start()

    def receive(self, timeout: float | None) -> Letter | None:
        try:
            letter = self._letters.get(timeout=timeout)
        except queue.Empty:
            return None
        if isinstance(letter, Exception):
            self._letters.put(letter)
            raise letter
        return letter

    def taken(self) -> int:
        return self._put - self._letters.qsize()

    def stop(self) -> None:
        with contextlib.suppress(ShmresError):  # Someone else has destroyed it.
            self.queue.close()
        if self._thread is not threading.current_thread():
            self._thread.join()
        super().stop()
        self._letters = queue.SimpleQueue()

    def _pin_all(self, pinning: Callable[[bool], Callable[[Any], Any]]) -> None:
        try:
            pin = pinning(True)
            while letter := super().receive(None):
                slot, parcel = letter
                self._letters.put((slot, parcel and _Pinned(parcel, pin)))
                self._put += 1
        except Exception as error:
            self._letters.put(error)


class _Pinned:
    def __init__(self, parcel: Parcel, pin: Callable[[Any], Any]) -> None:
        self._outcome: Reply | Exception
        try:
            reply = Reply(*parcel.open(pickling.loads))
            self._outcome = reply._replace(batch=pin(reply.batch))
        except Exception as error:
            self._outcome = error

    def open(self, loads: object) -> Reply:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome
