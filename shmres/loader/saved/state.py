"""The state of all the ranks that share an epoch, and the checks that one passes on loading."""

import reprlib
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from shmres.errors import DataLossError, InvalidArgumentError
from shmres.loader import generators
from shmres.loader.plan import Plan
from shmres.loader.position import Position
from shmres.loader.routes.route import Route
from shmres.loader.saved import fitting, older, parts
from shmres.store.arguments import check_counts
from shmres.store.spec import MALFORMED
from shmres.values import dtypes

_FORMAT = 3


class Loaded(NamedTuple):
    position: Position
    seed: int | None
    types: dict[str, str] | None


def to_state(
    plan: Plan,
    position: Position,
    last_end: Position | None,
    route: Route | None,
    seed: int | None,
    types: dict[str, str] | None,
) -> dict[str, Any]:
    """`route` is the latest, if it has a pool that knows more than the position does."""
    ranks = plan.ranks

    def report() -> list[Any]:
        unreturned = route.unreturned(position) if route and position.is_begun else []
        return [*zip(*ranks.gather((position.epoch, position.delivered, unreturned)), strict=True)]

    # From here to the last gathering no rank is inside next(), so the pool's marks stand still.
    epochs, delivered, unreturned = report()
    if len(set(epochs)) > 1:  # Those who are through count as far as their last batch.
        if position.epoch > min(epochs):
            position = last_end or Position(min(epochs))
        epochs, delivered, unreturned = report()
    if route and position.is_begun:
        position = route.completed(position, [one for r in ranks.local for one in unreturned[r]])
    part = parts.pack(parts.Part(position._replace(epoch=0, delivered=0), types))
    return _identity(plan) | {
        "format": _FORMAT,
        "seed": seed,
        "epoch": position.epoch,
        "delivered": list(delivered),
        "parts": ranks.gather(part),
        "saved by": plan.job_rank[0] if len(ranks) == 1 else 0,
        "shuffle seed": plan.sampling and plan.sampling.shuffle_seed,
        "contents": plan.source.contents(),
    }


def from_state(plan: Plan, state: Any) -> Loaded:
    try:
        state = _in_todays_format(plan, state)
        _check_identity(plan, state)
        seed, epoch, delivered = state["seed"], state["epoch"], state["delivered"]
        check_counts(seed or 0, epoch, state["saved by"], *delivered)
        position, types = parts.unpack(state["parts"][plan.ranks.rank])
        position = position._replace(epoch=epoch, delivered=delivered[plan.ranks.rank])
        if plan.node_share:
            first = parts.unpack(state["parts"][plan.ranks.local.start]).position
            position = position._replace(marks=first.marks)
        for name in (types or {}).values():
            dtypes.numpy_dtype(name)
        return Loaded(fitting.fitted(plan, position, state), seed, types)
    except InvalidArgumentError:
        raise
    except (*MALFORMED, RecursionError, SyntaxError, zlib.error) as error:
        raise DataLossError(
            f"Loader: the state is damaged, or not from state_dict(): {error!r}"
        ) from None


def restore_generators(plan: Plan, state: Any, saved: dict[str, str]) -> None:
    """Those of the trainer, which a framework has kept beside that state and in its format."""
    saved = saved if state["format"] == _FORMAT else older.saved_generators(saved)
    of_the_sampler = plan.sampling.generators if plan.sampling else {}
    generators.restore(saved, generators.the_globals() | of_the_sampler)


def _in_todays_format(plan: Plan, state: Any) -> Any:
    if not isinstance(state, Mapping) or "format" not in state:
        raise DataLossError(
            f"Loader: {reprlib.repr(state)} is not a state of shmres's loader; pass what its "
            f"state_dict() returned, not a file's name or the state of another class"
        )
    if state["format"] not in (1, 2, _FORMAT):
        raise InvalidArgumentError(
            f"Loader: the state has format {state['format']!r}, and this release of shmres reads "
            f"formats up to {_FORMAT}; upgrade shmres"
        )
    return state if state["format"] == _FORMAT else older.converted(plan, state)


def _identity(plan: Plan) -> dict[str, Any]:
    """What a saved state must agree with."""
    counts_batches = not (plan.source.takes_keys or plan.pool_size)
    return {
        "source": plan.source.identity(),
        "order": "pooled" if plan.shuffle_size else "shuffled" if plan.shuffle else "fixed",
        "remainder": plan.remainder,
        "nodes of ranks": list(plan.ranks.nodes),
        "batch_size": plan.batch_size if counts_batches else 0,
    }


def _check_identity(plan: Plan, state: Any) -> None:
    for key, ours in _identity(plan).items():
        if state[key] != ours:
            fault = f"was saved with {key} {state[key]!r}, but this loader has {ours!r}"
            raise fitting.refusal(state["epoch"], fault, "make it the same")
    plan.source.check_contents(state["contents"])
