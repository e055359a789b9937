"""A worker's life: take an order, carry it out, reply, until the trainer stops or dies."""

import contextlib
import dataclasses
import os
import signal
import sys
import threading
import traceback
import warnings
from typing import Any

from shmres._core.loader.marks import outlive
from shmres.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
)
from shmres.loader import channel
from shmres.loader.pool import Feeder, Pool
from shmres.loader.recipe import IDLE, Cook, Recipe, seed_generators
from shmres.queue import FIFOQueue
from shmres.store.attachment import release_all
from shmres.variable import Variable

STARTING = -2
"""In place of the index of the sample in hand, until the worker is ready."""


@dataclasses.dataclass
class Worker:
    recipe: Recipe
    pool: Pool | None
    board: Variable
    """The run that the trainer wants, then the sample that each of its workers has in hand."""
    trainer: int
    """The trainer's member id on the board."""
    slot: int
    """Among its trainer's workers."""
    place: int
    """Among those of its node."""
    number: int
    """Among the `count` of the whole job."""
    count: int
    orders: FIFOQueue
    replies: FIFOQueue

    def run_as_process(self) -> None:
        # These reach the whole job. The trainer decides what they mean, and may want to save first.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        warnings.filterwarnings("ignore", ".*nothing ever dequeued")
        threading.Thread(target=self._leave_with_the_trainer, daemon=True).start()
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
        self.run(is_process=True)

    def run(self, is_process: bool = False) -> None:
        with contextlib.suppress(OutOfRangeError, NotFoundError, FailedPreconditionError):
            self._serve(is_process)  # until the trainer closes a channel

    def _serve(self, is_process: bool) -> None:
        board = self.board.unlocked_view().data
        in_hand = board[1 + self.slot :]
        cook = Cook(self.recipe, self.number, self.count, in_hand, is_remote=True)
        feeder = self.pool and Feeder(self.pool, self.place, cook)
        run = None

        def is_wanted() -> bool:
            return board[0] == run

        while True:
            order, keys = channel.receive(self.orders, None)
            try:
                if order["run"] != run:
                    is_first, run = run is None, order["run"]
                    cook.begin_epoch(order["seed"], order["epoch"])
                    if is_process:  # A thread shares the trainer's generators.
                        self._seed_and_start(order, is_first)
                in_hand[0] = IDLE
                if feeder:
                    feeder.feed(order, is_wanted)
                reply = cook.batch(order, keys) if not feeder and is_wanted() else ({}, [])
                channel.send(self.replies, *reply)
            except Exception as error:
                channel.send(self.replies, _report(error, in_hand[0]), [])
                in_hand[0] = IDLE

    def _seed_and_start(self, order: dict[str, Any], is_first: bool) -> None:
        seed = seed_generators(order["seed"], order["epoch"], *order["salt"], self.number)
        if is_first and self.recipe.on_start:
            self.recipe.on_start(self.number, self.count, seed)

    def _leave_with_the_trainer(self) -> None:
        outlive(self.board._file.segment, self.trainer)
        try:
            release_all()
        finally:
            os._exit(1)


def _report(error: Exception, index: int) -> dict[str, Any]:
    if isinstance(error, InvalidArgumentError) and str(error).startswith("Loader: "):
        return {"refusal": str(error)}
    return {"traceback": "".join(traceback.format_exception(error)), "index": index}
