"""The state of all the ranks that share an epoch, and the checks that one passes on loading."""

import functools
import reprlib
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shmres.errors import DataLossError, InvalidArgumentError
from shmres.loader import generators
from shmres.loader.generators import mixed_seed
from shmres.loader.plan import Plan
from shmres.loader.position import Position
from shmres.loader.routes.route import Route
from shmres.loader.saved import fitting, older, parts, regrouping
from shmres.loader.saved.parts import Part, Saver
from shmres.loader.skipping import Skip
from shmres.store.arguments import check_counts
from shmres.store.spec import MALFORMED
from shmres.values import dtypes

_FORMAT = 3


class Loaded(NamedTuple):
    position: Position
    seed: int | None
    types: dict[str, str] | None
    skips: list[Skip]


def to_state(
    plan: Plan, part: Part, last_end: Position | None, route: Route | None, seed: int | None
) -> dict[str, Any]:
    """`route` is the latest, if it has a pool that knows more than the position does."""
    ranks, position = plan.ranks, part.position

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
    packed = ranks.gather(_packed(plan, part._replace(position=position)))
    return _state(plan, seed, position.epoch, list(delivered), packed)


def to_state_alone(plan: Plan, part: Part, seed: int | None) -> dict[str, Any]:
    """The other ranks have had as many batches, which tells their samples if a count can."""
    position, delivered, packed = part.position, [], []
    plan = plan.narrowed_to(position.left)
    is_told_by_count = plan.source.takes_keys and not plan.pool_size
    is_told_by_count &= plan.in_order or plan.gathers
    for rank in range(len(plan.ranks)):
        count = position.delivered
        if is_told_by_count:
            count = min(count, len(plan.share_of(rank)))
        theirs = position._replace(reached=count, places=())
        if position.base_seed is not None:
            theirs = theirs._replace(base_seed=mixed_seed(position.base_seed, rank, count))
        own = part if rank == plan.ranks.rank else Part(theirs, part.types)
        delivered.append(count)
        packed.append(_packed(plan, own) if is_told_by_count or not position.steps else None)
    return _state(plan, seed, position.epoch, delivered, packed)


def _packed(plan: Plan, part: Part) -> tuple[Any, ...]:
    dealing = plan.sampling and plan.sampling.dealing
    saver = Saver(plan.job_rank[1], dealing.order if dealing else "", bool(plan.in_order))
    position = part.position._replace(epoch=0, delivered=0)
    return parts.pack(part._replace(position=position, saver=saver))


def _state(
    plan: Plan, seed: int | None, epoch: int, delivered: list[int], packed: list[Any]
) -> dict[str, Any]:
    return _identity(plan) | {
        "format": _FORMAT,
        "seed": seed,
        "epoch": epoch,
        "delivered": delivered,
        "parts": packed,
        "remainder": plan.remainder,
        "nodes of ranks": list(plan.ranks.nodes),
        "saved by": plan.job_rank[0] if len(plan.ranks) == 1 else 0,
        "shuffle seed": plan.sampling and plan.sampling.shuffle_seed,
        "contents": plan.source.contents(),
    }


def from_state(plan: Plan, state: Any) -> Loaded:
    try:
        state = _in_todays_format(plan, state)
        check_counts(state["seed"] or 0, state["epoch"], state["saved by"], *state["delivered"])
        _check_parts(state)
        part_of = functools.cache(functools.partial(_unpacked, state))
        everyone = range(len(state["parts"]))
        _check_sampler(plan, part_of(0))
        _check_identity(plan, state)
        if regrouping.is_needed(plan, state, part_of(0)):
            position = regrouping.regrouped(plan, state, list(map(part_of, everyone)))
            own = part_of(0)
        else:
            position, own = _own_position(plan, state, part_of), part_of(plan.ranks.rank)
        for name in (own.types or {}).values():
            dtypes.numpy_dtype(name)
        with_skips = everyone if plan.max_skipped else ()
        skips = [skip for rank in with_skips for skip in part_of(rank).skips]
        return Loaded(position, state["seed"], own.types, skips)
    except InvalidArgumentError:
        raise
    except (*MALFORMED, ArithmeticError, RecursionError, SyntaxError, zlib.error) as error:
        raise DataLossError(
            f"Loader: the state is damaged, or not from state_dict(): {error!r}"
        ) from None


def restore_generators(plan: Plan, state: Any, saved: dict[str, str]) -> None:
    """Those of the trainer, which a framework has kept beside that state and in its format."""
    saved = saved if state["format"] == _FORMAT else older.saved_generators(saved)
    of_the_sampler = plan.sampling.generators if plan.sampling else {}
    generators.restore(saved, generators.the_globals() | of_the_sampler)


def _check_parts(state: Any) -> None:
    if None in state["parts"]:
        fault = "was saved while other ranks were busy, and only they knew their samples"
        raise fitting.refusal(state["epoch"], fault, "load an earlier one")
    if not len(state["parts"]) == len(state["delivered"]) == len(state["nodes of ranks"]):
        raise ValueError("its lists are not all of the same ranks")


def _unpacked(state: Any, rank: int) -> Part:
    part = parts.unpack(state["parts"][rank])
    position = part.position._replace(epoch=state["epoch"], delivered=state["delivered"][rank])
    return part._replace(position=position)


def _own_position(plan: Plan, state: Any, part_of: Callable[[int], Part]) -> Position:
    _check_same(state, "remainder", plan.remainder)
    position = (own := part_of(plan.ranks.rank)).position
    if plan.node_share:
        position = position._replace(marks=part_of(plan.ranks.local.start).position.marks)
    return fitting.fitted(plan, position, state, own.saver)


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
        "batch_size": plan.batch_size if counts_batches else 0,
    }


def _check_sampler(plan: Plan, part: Part) -> None:
    is_dealt = plan.sampling and plan.sampling.dealing
    if part.position.is_partway and part.saver.dealt_order and not is_dealt:
        fault = f"is of a DistributedSampler, {part.saver.dealt_order}"
        remedy = "give this loader one, with num_replicas=1 and rank=0 if it is alone"
        raise fitting.refusal(part.position.epoch, fault, remedy)


def _check_identity(plan: Plan, state: Any) -> None:
    for key, ours in _identity(plan).items():
        _check_same(state, key, ours)
    plan.source.check_contents(state["contents"])


def _check_same(state: Any, key: str, ours: Any) -> None:
    if state[key] != ours:
        fault = f"was saved with {key} {state[key]!r}, but this loader has {ours!r}"
        raise fitting.refusal(state["epoch"], fault, "make it the same")
