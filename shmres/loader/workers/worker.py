"""A worker's life: take an order, carry it out, reply, until the trainer stops or dies."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from typing import Any

from shmres._core.loader.board import outlive
from shmres._core.loader.samples import IDLE, STARTING, UNNUMBERED
from shmres._core.loader.writer import ArenaWriter
from shmres.errors import FailedPreconditionError, NotFoundError, OutOfRangeError
from shmres.kinds import attach
from shmres.loader import generators
from shmres.loader.bookmark import Reply
from shmres.loader.collate import stacking
from shmres.loader.failures import Failure
from shmres.loader.meter import TRAINER, WANTED
from shmres.loader.recipe import Recipe, Seat, Start
from shmres.loader.sources import RecordFiles, Stream
from shmres.loader.workers.feeder import Feeder
from shmres.loader.workers.messages import BEGIN, FETCH, ArenaFile, Packed, pack_reply
from shmres.store.access import detach_quietly, segment_of
from shmres.store.attachment import release_all
from shmres.store.handle import ResourceHandle
from shmres.store.segment_file import sweep

STOPPED = -1
"""In place of the run that the trainer wants."""
WHILE_STARTING = " while starting"

_LEFT_TO_THE_TRAINER = (signal.SIGINT, signal.SIGTERM)


@dataclasses.dataclass
class Assignment:
    """Resources go by handle under every start method, so that a worker holds only its own."""

    recipe: Recipe
    slot: int
    """Among its trainer's workers."""
    seat: Seat
    prefetch: int
    arena: ArenaFile
    board: ResourceHandle
    orders: ResourceHandle
    replies: ResourceHandle

    def run(self, is_process: bool) -> None:
        if is_process:
            _settle_in()
        # These mean that the trainer has closed its queues.
        with contextlib.suppress(OutOfRangeError, NotFoundError, FailedPreconditionError):
            _Worker(self, is_process).serve()


def _settle_in() -> None:
    # These reach the whole job. The trainer decides what they mean, and may want to save first.
    for number in _LEFT_TO_THE_TRAINER:
        signal.signal(number, _ignore)
    os.register_at_fork(after_in_child=_heed_signals)
    multiprocessing.current_process().daemon = False  # so that it may start processes
    warnings.filterwarnings("ignore", ".*nothing ever dequeued")
    with contextlib.suppress(OSError):  # A worker that is given an order waits for a free core,
        if os.sched_getscheduler(0) == os.SCHED_OTHER:  # instead of taking the trainer's.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def _ignore(*_: object) -> None:
    """Not SIG_IGN, which programs that the worker runs would inherit."""


def _heed_signals() -> None:
    for number in _LEFT_TO_THE_TRAINER:
        if signal.getsignal(number) is _ignore:
            signal.signal(number, signal.SIG_DFL)


def sample_in_hand(recipe: Recipe, in_hand: int, keys: Any) -> str:
    """For the end of a sentence about a worker."""
    if in_hand == STARTING:
        return WHILE_STARTING
    source = recipe.source
    is_gathered = isinstance(source, RecordFiles) and isinstance(keys, bytes)
    on = " on the batch that starts with" if is_gathered or recipe.getitems() else " on"
    if in_hand <= UNNUMBERED:
        with contextlib.suppress(TypeError, IndexError):
            return f"{on} {source.name(list(keys)[UNNUMBERED - in_hand])}"
    return "" if in_hand < 0 else f"{on} {source.name(in_hand)}"


class _Worker:
    def __init__(self, assignment: Assignment, is_process: bool) -> None:
        self._recipe, self._slot, self._seat = assignment.recipe, assignment.slot, assignment.seat
        self._is_process, self._is_started = is_process, False
        self._arena = ArenaWriter(assignment.arena.open(keep=False), assignment.prefetch + 2)
        self._board = attach(assignment.board)
        self._orders, self._replies = attach(assignment.orders), attach(assignment.replies)
        self._meter = self._board.meter
        self._meter.seat(self._slot, segment_of(self._board).own_member(), STARTING)
        self._stopwatch = self._meter.stopwatch(self._slot)
        self._fetcher = self._recipe.source.fetcher(self._recipe, self._seat, self._stopwatch)
        self._feeder: Feeder | None = None
        self._start_failure: Failure | None = None
        if is_process:
            stacking.allocate_with(self._arena.allocate)
            threading.Thread(target=self._leave_with_the_trainer, daemon=True).start()

    def serve(self) -> None:
        arena, stopwatch = self._arena, self._stopwatch
        try:
            while True:
                kind, order, returned, freed = self._orders.dequeue()
                if self._meter.cells[WANTED] == STOPPED:
                    return
                arena.hear(returned, freed)
                stopwatch.start_work()
                try:
                    frame = arena.frame(self._slot, *self._answer(kind, order))
                except Exception as error:  # The batch does not pickle, or does not fit.
                    frame = arena.frame(self._slot, *pack_reply(self._failed(error, None)))
                stopwatch.end_work()
                self._replies.enqueue(frame)
        finally:
            for queue in (self._orders, self._replies):
                detach_quietly(queue)
            if self._feeder:
                self._feeder.let_go()

    def _answer(self, kind: int, given: Any) -> Packed:
        """Nothing else refers to the batch once this returns, so its blocks can be lent."""
        try:
            if kind == BEGIN:
                reply = self._begin(given)
            elif self._start_failure:
                reply = Reply(failure=self._start_failure)
            elif kind == FETCH:
                reply = self._fetcher.fetch(given)
            else:
                self._feeder = self._feeder or Feeder(given.pool, self._fetcher)
                self._feeder.feed(given, lambda: self._meter.cells[WANTED] == given.run)
                reply = Reply()
        except Exception as error:
            reply = self._failed(error, given)
            if kind == BEGIN:  # It is raised in place of each batch.
                self._start_failure, reply = reply.failure, Reply()
        if reply.has_ended and self._is_process:
            reply = reply._replace(generators=generators.save())
        return pack_reply(reply)

    def _failed(self, error: Exception, keys: Any) -> Reply:
        place = sample_in_hand(self._recipe, self._meter.in_hand(self._slot), keys)
        return Reply(failure=Failure.of(error, self._seat.worker, place))

    def _begin(self, start: Start) -> Reply:
        member, was_started = self._meter.member(self._slot), self._is_started
        if was_started or not self._is_process:  # A replacement keeps those of its epoch.
            self._meter.forget_slowest(self._slot)
        if self._is_process:  # A thread shares the trainer's generators.
            self._meter.seat(self._slot, member, STARTING)
            self._seed_and_start(start)
            self._meter.seat(self._slot, member, IDLE)
        is_stream = isinstance(self._recipe.source, Stream)
        saved = generators.save() if was_started and is_stream else None
        self._start_failure = None
        return self._fetcher.begin(start)._replace(generators=saved)

    def _seed_and_start(self, start: Start) -> None:
        framework, worker = self._recipe.framework, self._seat.worker
        if self._is_started:
            if start.worker_seed is None and not framework.keeps_seeds:
                generators.seed_globals(start.seed, start.epoch, *start.salt, worker)
            framework.start_epoch(start.shared_seed)
            return
        if (base := start.worker_seed) is None:
            seed = generators.seed_globals(start.seed, start.epoch, *start.salt, worker)
        else:
            base = generators.mixed_seed(base, *start.salt) if start.salt else base
            seed = framework.seed_worker(base, self._seat)
        framework.start_worker(self._seat, seed, start.shared_seed)
        self._is_started = True

    def _leave_with_the_trainer(self) -> None:
        with contextlib.suppress(FailedPreconditionError):  # This process is leaving by itself.
            outlive(segment_of(self._board), self._meter.cells[TRAINER])
            try:
                release_all()
                sweep()  # what only the trainer held
            finally:
                os._exit(1)
