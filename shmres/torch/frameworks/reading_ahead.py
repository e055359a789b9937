"""Saving a loader as it was before the batches that a framework has taken and not trained on."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shmres.loader import generators
from shmres.loader.engine import Engine
from shmres.loader.plan import Plan
from shmres.loader.position import Position

PlainGenerators = tuple[tuple[str, str], ...]
"""Not a dict, whose keys `torch.distributed.checkpoint` would want to find again."""


class _Moment(NamedTuple):
    position: Position
    generators: PlainGenerators


class ReadingAhead:
    """With no workers, such a batch has drawn from the trainer's generators, which are saved later.

    So on resuming it is made again from the numbers that it had, and does not draw twice.
    """

    def __init__(self, most: int | None = None) -> None:
        self._moments: collections.deque[_Moment] = collections.deque(maxlen=most)
        self.to_make_again: list[PlainGenerators] = []
        self._has_workers = False

    def __len__(self) -> int:
        return len(self._moments)

    def start(self, loader: Any) -> None:
        """With each iterator."""
        self._has_workers = loader.num_workers > 0
        self.forget()

    def forget(self) -> None:
        self._moments.clear()

    def take(self, engine: Engine, next_batch: Callable[[], Any]) -> Any:
        if not self.to_make_again:
            return self._take(engine, next_batch)
        with generators.kept():
            generators.restore(dict(self.to_make_again.pop(0)), generators.the_globals())
            return self._take(engine, next_batch)

    def plan_of_the_epoch(self, plan: Plan) -> Plan:
        return plan.narrowed_to(self._moments[-1].position.left if self._moments else None)

    def before(self, count: int) -> tuple[Position, Sequence[PlainGenerators]]:
        """The position before that many batches, and what `to_make_again` must then be."""
        moments = list(self._moments)[-count:]
        return moments[0].position, tuple(one.generators for one in moments if one.generators)

    def _take(self, engine: Engine, next_batch: Callable[[], Any]) -> Any:
        saved = {} if self._has_workers else generators.save(generators.the_globals())
        self._moments.append(_Moment(engine.position, tuple(saved.items())))
        return next_batch()
