"""A trainer's workers: starting, watching, replacing and stopping them."""

import collections
import dataclasses
import signal
import threading
import time
import warnings
from typing import Any

import numpy as np

from shmres.errors import DeadlineExceededError, InvalidArgumentError, WorkerError
from shmres.loader import channel
from shmres.loader.pool import Pool
from shmres.loader.recipe import IDLE, Recipe
from shmres.loader.shares import Ranks
from shmres.loader.sources import Stream
from shmres.loader.worker import STARTING, Worker
from shmres.variable import Variable

Message = tuple[dict[str, Any], list[Any]]

WATCH_INTERVAL = 0.02
_FATAL_KILLS = 3  # on one sample in one epoch
_FATAL_KILLS_ON_A_BATCH = 10  # wherever in it; more, as kills from outside may add up here
_PATIENCE = 2.0  # seconds for a worker to put down unwanted work, before it is killed


@dataclasses.dataclass
class _Member:
    worker: Worker
    process: Any
    owed: collections.deque[Message]
    """The orders not yet answered. Each gets one reply, in order."""
    answered: int = 0

    def end(self) -> None:
        if not isinstance(self.process, threading.Thread):
            self.process.kill()
            self.process.join()
        self.worker.orders.destroy()
        self.worker.replies.destroy()


class Crew:
    """With no `context`, its one worker is a thread."""

    def __init__(
        self,
        recipe: Recipe,
        pool: Pool | None,
        ranks: Ranks,
        size: int,
        context: Any,
        persistent: bool,
    ) -> None:
        self._recipe, self._pool, self._ranks, self._context = recipe, pool, ranks, context
        self.size, self._persistent = size, persistent
        self._board_variable = Variable(np.zeros(1 + size, np.int64))
        self._board = self._board_variable.unlocked_view()
        self._members: list[_Member] = []
        self._kills: collections.Counter[tuple[int, ...]] = collections.Counter()
        self._next_watch = 0.0
        self.replaced = 0

    @property
    def pids(self) -> list[int]:
        return [member.process.pid for member in self._members if self._context]

    @property
    def is_idle(self) -> bool:
        return not any(member.owed for member in self._members)

    def begin(self, run: int) -> None:
        """Have every worker running, with nothing to do."""
        if self._persistent:
            self.recall()
        else:
            self.stop()
        self._kills.clear()
        self.watch(now=True)
        while len(self._members) < self.size:
            self._members.append(self._start(len(self._members)))
        self._board[0] = run

    def recall(self) -> None:
        """Call off the orders that are under way."""
        self._board[0] = 0
        deadline = time.monotonic() + _PATIENCE
        for slot, member in enumerate(self._members):
            while member.owed and member.process.is_alive() and time.monotonic() < deadline:
                self._take_reply(member, WATCH_INTERVAL)
            if not member.process.is_alive():
                member.owed.clear()  # `watch` reports it.
            elif member.owed:
                member.end()
                self._members[slot] = self._start(slot)

    def stop(self) -> None:
        self._board[0] = 0
        members, self._members = self._members, []
        for member in members:
            member.worker.orders.close()
        deadline = time.monotonic() + _PATIENCE / 4
        for member in members:
            member.process.join(max(0, deadline - time.monotonic()))
            member.end()

    def close(self) -> None:
        self.stop()
        self._board_variable.destroy()

    def order(self, slot: int, message: Message) -> None:
        self._members[slot].owed.append(message)
        channel.send(self._members[slot].worker.orders, *message)

    def reply(self, slot: int, timeout: float = WATCH_INTERVAL) -> Message | None:
        """A worker's next reply, or None if it has none yet."""
        message = self._take_reply(self._members[slot], timeout)
        if message and "refusal" in message[0]:
            raise InvalidArgumentError(message[0]["refusal"])
        if message and "traceback" in message[0]:
            culprit = self._culprit(message[0]["index"])
            raise WorkerError(f"Loader: worker {slot} raised{culprit}:\n{message[0]['traceback']}")
        return message

    def watch(self, now: bool = False) -> None:
        """Replace dead workers. It is cheap to call often."""
        if not now and time.monotonic() < self._next_watch:
            return
        self._next_watch = time.monotonic() + WATCH_INTERVAL
        for slot, member in enumerate(self._members):
            is_dead = not member.process.is_alive()
            if self._pool and member.owed and member.worker.replies.size():
                self.reply(slot)
            if is_dead:
                self._replace(slot, member)

    def _take_reply(self, member: _Member, timeout: float) -> Message | None:
        try:
            message = channel.receive(member.worker.replies, timeout)
        except DeadlineExceededError:
            return None
        member.owed.popleft()
        member.answered += 1
        return message

    def _replace(self, slot: int, dead: _Member) -> None:
        index = int(self._board[1 + slot])
        death = f"Loader: worker {slot} {_fate(dead.process)}{self._culprit(index)}"
        if dead.owed and isinstance(self._recipe.source, Stream):
            raise WorkerError(
                f"{death}, and an iterable cannot go on from where it was; a map-style dataset or "
                f"a FixedLengthRecordReader could"
            )
        self._kills[slot, index] += index != IDLE
        if self._kills[slot, index] >= _FATAL_KILLS:
            raise WorkerError(f"{death}, as did the {_FATAL_KILLS - 1} workers before it")
        if dead.owed:
            work = slot, dead.answered, self._pool.next_cut(dead.worker.place) if self._pool else 0
            self._kills[work] += 1
            if self._kills[work] >= _FATAL_KILLS_ON_A_BATCH:
                raise WorkerError(
                    f"{death}, and {_FATAL_KILLS_ON_A_BATCH} have now died on the same batch; look "
                    f"at collate_fn, and at whether a batch fits in memory"
                )
        warnings.warn(f"{death}; another takes over its work", RuntimeWarning, stacklevel=1)
        dead.end()
        self.replaced += 1
        self._members[slot] = self._start(slot)
        self._members[slot].answered = dead.answered
        for order, keys in dead.owed:  # New salt, or its random numbers would come round again.
            self.order(slot, (order | {"salt": [*order["salt"], self.replaced]}, keys))

    def _culprit(self, index: int) -> str:
        source = self._recipe.source
        if index == STARTING:
            return " while starting"
        return "" if index < 0 or isinstance(source, Stream) else f" on {source.name(index)}"

    def _start(self, slot: int) -> _Member:
        ranks = self._ranks
        self._board[1 + slot] = STARTING
        worker = Worker(
            self._recipe,
            self._pool,
            self._board_variable,
            trainer=self._board_variable._file.segment.own_member(),
            slot=slot,
            place=(ranks.rank - ranks.local.start) * self.size + slot,
            number=ranks.rank * self.size + slot,
            count=len(ranks) * self.size,
            orders=channel.new_channel(),
            replies=channel.new_channel(),
        )
        process = (
            self._context.Process(target=worker.run_as_process, daemon=True)
            if self._context
            else threading.Thread(target=worker.run, daemon=True)
        )
        try:
            process.start()
        except BaseException:
            worker.orders.destroy()
            worker.replies.destroy()
            raise
        return _Member(worker, process, collections.deque())


def _fate(process: Any) -> str:
    if isinstance(process, threading.Thread):
        return "ended"
    code = process.exitcode
    cause = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    return f"(pid {process.pid}) {cause}"
