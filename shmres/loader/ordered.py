"""An epoch in a fixed order: workers make whole batches, and the trainer takes them in turn."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from shmres.loader import tree
from shmres.loader.crew import Crew, Message
from shmres.loader.recipe import Cook, Recipe, generators_kept
from shmres.loader.sources import RecordFiles


def index_orders(batches: Iterable[Any]) -> Iterator[Message]:
    for indices in batches:
        keys = indices if isinstance(indices, np.ndarray) and indices.ndim == 1 else list(indices)
        if keys is indices or all(type(key) is int for key in keys):
            yield {"keys": None}, [np.asarray(keys)]
        else:  # A sampler may give keys of any kind.
            root, leaves = tree.flatten(keys)
            yield {"keys": root}, list(leaves.values())


def record_orders(source: RecordFiles, spans: Iterable[range]) -> Iterator[Message]:
    files = source.pieces(None)
    for span in spans:
        yield {"cuts": [(cut.index, cut.size) for cut in source.cuts(files, span)]}, []


def stream_orders() -> Iterator[Message]:
    return itertools.repeat(({}, []))


def from_workers(
    crew: Crew,
    orders: Iterator[Message],
    epoch: dict[str, Any],
    ahead: int,
    wait: Callable[[], None],
) -> Iterator[Message]:
    """Gives each worker `ahead` orders at once. One whose stream has ended gets no more."""
    turns: collections.deque[int] = collections.deque()

    def order_next(slot: int) -> None:
        for order, keys in itertools.islice(orders, 1):
            crew.order(slot, (epoch | order, keys))
            turns.append(slot)

    def replies() -> Iterator[Message]:
        while turns:
            slot = turns.popleft()
            crew.watch()
            while (reply := crew.reply(slot)) is None:
                wait()
            if "count" in reply[0]:
                order_next(slot)
                yield reply

    for slot in [*range(crew.size)] * ahead:
        order_next(slot)
    return replies()


def from_this_process(
    recipe: Recipe, orders: Iterator[Message], epoch: dict[str, Any], rank: int, ranks: int
) -> Iterator[Message]:
    cook = Cook(recipe, rank, ranks, [0], is_remote=False)
    cook.begin_epoch(epoch["seed"], epoch["epoch"])
    for order in orders:
        with generators_kept() if recipe.deterministic else contextlib.nullcontext():
            facts, values = cook.batch(*order)
        if "count" not in facts:
            return
        if "structure" in facts:  # as the copy from a worker would leave them
            values = [x if isinstance(x, list) else np.require(x, None, ["C", "W"]) for x in values]
        yield facts, values
