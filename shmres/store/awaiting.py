"""Awaiting a call that can wait, without a thread. `_core/base/waiter.pyx` has the other half.

The call runs in its task, and nothing is awaited between its success and its return. So a
cancellation, which arrives only at an `await`, finds either nothing done or the result delivered.
"""

import asyncio
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from shmres._core.base.waiter import Parked, Waiter, Waker
from shmres._core.base.waiting import deadline_after

Result = TypeVar("Result")
_Line = OrderedDict[Waiter, None]

_MOST_TICKETS = 128  # of a loop, in one shared line; further tasks get theirs later
_MOST_WOKEN = 8  # in one pass of the loop, which may give each a whole turn
_TURN = 0.0005  # seconds for which a task may make calls without giving way
_LONGEST_NAP = 1.0
_FOR_EVER = deadline_after(None, "")

_listeners: "weakref.WeakValueDictionary[int, _Listener]" = weakref.WeakValueDictionary()


def new_waiter(timeout: float | None, label: str) -> Waiter:
    return Waiter(deadline_after(timeout, label))


async def awaited(call: Callable[[Any], Result], waiter: Waiter, topic: Hashable) -> Result:
    """Make `call(waiter)` until it ends. A loop's tasks with the same `topic` go in order."""
    loop = asyncio.get_running_loop()
    listener = _listeners.get(id(loop)) or _Listener(loop)
    if listener.has_had_its_turn():
        await asyncio.sleep(0)
    line = listener.join(topic, waiter)
    try:
        while True:
            waiter.is_behind = next(iter(line)) is not waiter
            if (
                not waiter.is_behind
                or waiter is _next_to_take_a_ticket(line)
                or time.monotonic_ns() >= waiter.deadline
            ):
                try:
                    return call(waiter)
                except Parked:
                    if follower := _next_to_take_a_ticket(line):
                        listener.wake(follower)
            await listener.sleep(waiter)
    finally:
        listener.leave(topic, waiter)


def _next_to_take_a_ticket(line: _Line) -> Waiter | None:
    """Tickets stand in the tasks' order, and enough must be left for the first of every loop."""
    if 1 < len(line) <= _MOST_TICKETS:
        for waiter in line:
            if not waiter.has_ticket:
                return waiter if next(iter(line)).sees_tickets_to_spare() else None
    return None


class _Listener:
    """Wakes the waiting tasks of one loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._waker = loop, Waker()
        self._lines: dict[Hashable, _Line] = {}
        self._sleepers: dict[Waiter, asyncio.Future[None]] = {}
        self._listening: set[Waiter] = set()
        self._due: deque[asyncio.Future[None]] = deque()
        self._is_waking = False
        self._last_task: weakref.ref[Any] | None = None
        self._turn_ends = 0.0
        loop.add_reader(self._waker.fd, _Reader(self))
        _listeners[id(loop)] = self

    def has_had_its_turn(self) -> bool:
        """A task whose calls never have to wait would otherwise keep the loop for ever."""
        task, now = weakref.ref(asyncio.current_task(self._loop) or self), time.monotonic()
        is_same = task is self._last_task
        if is_same and now < self._turn_ends:
            return False
        self._last_task, self._turn_ends = task, now + _TURN
        return is_same

    def join(self, topic: Hashable, waiter: Waiter) -> _Line:
        line = self._lines.setdefault(topic, OrderedDict())
        line[waiter] = None
        return line

    def leave(self, topic: Hashable, waiter: Waiter) -> None:
        line = self._lines[topic]
        was_first = next(iter(line)) is waiter
        del line[waiter]
        if not line:
            del self._lines[topic]
        elif was_first and not self._loop.is_closed():
            self.wake(next(iter(line)))
        waiter.leave()

    async def sleep(self, waiter: Waiter) -> None:
        """Until its bell rings, it becomes the first of its line, or it is time to look again."""
        woken = self._sleepers[waiter] = self._loop.create_future()
        seconds = self._longest_sleep(waiter)
        timer = None if seconds is None else self._loop.call_later(seconds, self.wake, waiter)
        try:
            if waiter.has_ticket and not (waiter.is_behind or waiter.is_locked_out):
                self._listening.add(waiter)
                if not waiter.listen(self._waker):
                    self.wake(waiter)
            await woken
        finally:
            self._last_task = None
            self._sleepers.pop(waiter, None)
            self._listening.discard(waiter)
            if timer:
                timer.cancel()

    def wake(self, waiter: Waiter) -> None:
        self._listening.discard(waiter)
        if (woken := self._sleepers.pop(waiter, None)) is not None:
            self._due.append(woken)
            if not self._is_waking:
                self._wake_some()

    def leave_all(self) -> None:
        for waiter in [waiter for line in self._lines.values() for waiter in line]:
            waiter.leave()

    def answer(self) -> None:
        self._waker.drain()
        for waiter in [waiter for waiter in self._listening if waiter.has_rung()]:
            self.wake(waiter)

    def _longest_sleep(self, waiter: Waiter) -> float | None:
        if waiter.is_locked_out:
            return waiter.nap / 1e9
        left = (waiter.deadline - time.monotonic_ns()) / 1e9
        if waiter.is_behind:
            return None if waiter.deadline == _FOR_EVER else left
        # Naps are only for wake-ups that a kill has lost, so many of them must not fill the loop.
        return min(left, waiter.nap / 1e9 * (1 + len(self._listening) // 8), _LONGEST_NAP)

    def _wake_some(self) -> None:
        """A few in each pass, so that the loop's other work goes on however many are due."""
        self._is_waking = bool(self._due)
        for _ in range(min(len(self._due), _MOST_WOKEN)):
            if not (woken := self._due.popleft()).cancelled():
                woken.set_result(None)
        if self._is_waking:
            self._loop.call_soon(self._wake_some)


class _Reader:
    """Only the loop refers to it, so it ends when the loop is closed."""

    def __init__(self, listener: _Listener) -> None:
        self._listener = listener

    def __call__(self) -> None:
        self._listener.answer()

    def __del__(self) -> None:
        self._listener.leave_all()  # Tasks that will never run again must reserve nothing.
