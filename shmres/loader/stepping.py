"""Equal steps on every rank, for streams, whose shares nobody knows ahead."""

import functools
from collections.abc import Callable
from typing import Any

from shmres.errors import FailedPreconditionError
from shmres.loader.fetchers import END
from shmres.loader.plan import Plan
from shmres.loader.routes.route import Route


def stepper_for(plan: Plan) -> Callable[[Route], Any] | None:
    """What gives a route's next batch, unless its own `next` will do."""
    if plan.source.takes_keys or plan.remainder == "uneven":
        return None
    if plan.length is None:
        return functools.partial(_next_by_asking, until_all_end=plan.remainder == "repeat")
    return _ByCount(plan.batch_count())


class _ByCount:
    """The stream is cut short, or its last batch is repeated."""

    def __init__(self, steps: int) -> None:
        self._steps, self._last = steps, END

    def __call__(self, route: Route) -> Any:
        if route.position.steps >= self._steps:
            return END
        if (batch := route.next()) is not END:
            self._last = batch
        elif self._last is END:
            raise FailedPreconditionError(
                "Loader: this rank has no batch to give, so it cannot keep step with the others; "
                'use fewer ranks, or remainder="uneven"'
            )
        else:
            _count_a_step(route)
        return self._last


def _next_by_asking(route: Route, *, until_all_end: bool) -> Any:
    """A rank that has run out borrows its batch, so it has nothing to remember across a resume."""
    batch, ranks = route.next(), route.plan.ranks
    route.is_sound = False
    have_one = ranks.gather(batch is not END)
    if all(have_one):
        return batch
    if not until_all_end:
        return END
    assert ranks.mailbox
    if not any(have_one):
        ranks.mailbox.take_back()
        return END
    if ranks.rank == have_one.index(True):
        ranks.mailbox.lend(batch)
    ranks.gather(None)
    if batch is not END:
        return batch
    _count_a_step(route)
    return ranks.mailbox.borrow()


def _count_a_step(route: Route) -> None:
    route.is_sound = False
    route.position = route.position._replace(steps=route.position.steps + 1)
