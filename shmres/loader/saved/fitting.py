"""A saved position, made to fit the loader that is to go on from it, or else refused."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmres.errors import InvalidArgumentError
from shmres.loader import marks as bits
from shmres.loader import team
from shmres.loader.generators import Saved, mixed_seed
from shmres.loader.orders import GatheredOrder
from shmres.loader.place import Opening, Place
from shmres.loader.plan import Plan
from shmres.loader.position import Marks, Position, SamplerPlace
from shmres.loader.saved.parts import Saver


def refusal(epoch: int, fault: str, remedy: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"Loader: the state {fault}; {remedy}, or start afresh with set_epoch({epoch})"
    )


def fitted(plan: Plan, position: Position, state: Any, saver: Saver) -> Position:
    """It raises ValueError for what no loader could have saved."""
    if position.is_begun:
        check_order(plan, position)
    plan = plan.narrowed_to(position.left)
    check_position(plan, position, state)
    if plan.node_share and position.is_begun:
        # A gathered order goes on as it was.
        marks_of = _counted_marks if plan.gathers else marks_of_a_pool
        position = position._replace(marks=marks_of(plan, position, state))
    position = for_these_workers(plan, position)
    if len(plan.ranks) == 1 and state["saved by"] != plan.job_rank[0]:
        if position.steps and not saver.is_in_order:
            fault = f"is rank {state['saved by']}'s, which took its batches in an order of its own"
            raise refusal(position.epoch, fault, "save and load each rank's own")
        position = _for_another_rank(plan, position, state)
    if plan.pool_size and (held := sum(len(place.in_the_pool) for place in position.places)):
        if position.marks.window > plan.pool_size:
            fault = (
                f"is of a pool of {position.marks.window:,}, and this one has {plan.pool_size:,}"
            )
            raise refusal(position.epoch, fault, "give it as large a shuffle_buffer")
        if held > team.register_size(plan):
            raise ValueError("it has more samples in its pool than fit")
    return position._replace(turn=position.turn % plan.slots)


def check_position(plan: Plan, position: Position, state: Any) -> None:
    edges = [position.reached, *itertools.chain(*position.early)]
    if edges != sorted(edges) or (position.delivered and not position.is_begun):
        raise ValueError("its counts contradict each other")
    if position.is_begun and position.sampler is None and plan.source.takes_keys:
        if max(position.delivered, edges[-1]) > len(plan.share) or state["seed"] is None:
            raise ValueError("it counts more samples than an epoch has, or has no seed")
        if position.drawn != position.delivered and not plan.shuffle_size:
            raise ValueError("its counts contradict each other")
    for place in position.places:
        if not all(one.opening for one in place.earlier) or (place.made and not place.opening):
            raise ValueError("a worker's place in its stream is not whole")


def check_order(plan: Plan, position: Position) -> None:
    def name(gives_batches: bool | None) -> str:
        if gives_batches is None:
            return "shmres's own order"
        return f"the order of a sampler of {'batches' if gives_batches else 'keys'}"

    sampling, theirs = plan.sampling, position.sampler and position.sampler.gives_batches
    ours = None if sampling is None else not sampling.group
    if theirs is None and not (sampling and sampling.is_given):
        return
    if (theirs is None) != (ours is None) or (theirs != ours and plan.source.takes_keys):
        fault = f"was saved in {name(theirs)}, but this loader has {name(ours)}"
        raise refusal(position.epoch, fault, "make it the same")


def marks_of_a_pool(plan: Plan, position: Position, state: Any) -> Marks:
    """One for each sample that the node has delivered."""
    if not _counted_marks(plan, position, state).window:
        return position.marks
    order = GatheredOrder(plan, position, state["seed"])
    return Marks(bits.as_text(order.marks_after(state["delivered"])))


def _counted_marks(plan: Plan, position: Position, state: Any) -> Marks:
    marks, delivered, local = position.marks, state["delivered"], plan.ranks.local
    counts = (marks.counts or (0,) * len(delivered)) if marks.window else tuple(delivered)
    marked = np.count_nonzero(bits.from_text(marks.bits, len(plan.node_share)))
    if marked != sum(counts[r] for r in local) or any(counts[r] > delivered[r] for r in local):
        raise ValueError("its marks do not match its counts")
    return marks._replace(counts=counts)


def for_these_workers(plan: Plan, position: Position) -> Position:
    if (count := len(position.places)) in (0, plan.slots):
        return position
    if position.is_begun and not plan.source.takes_keys:
        fault = f"holds the places of {count} workers, but this loader has {plan.slots}"
        raise refusal(position.epoch, fault, "give it as many")
    warn_of_lost_states(position.places)
    return _with_other_numbers(plan, position)


def warn_of_lost_states(places: Sequence[Place]) -> None:
    if any(place.snapshots for place in places):
        text = f"Loader: the dataset's own states are left out, as {len(places)} workers saved them"
        warnings.warn(text, RuntimeWarning, stacklevel=7)


def _for_another_rank(plan: Plan, position: Position, state: Any) -> Position:
    """As when only the first rank's is kept. Ranks that are in step have had as many batches."""
    saver, sampling = state["saved by"], plan.sampling
    fault, remedy = f"is rank {saver}'s", "save and load each rank's own"
    is_seeded_apart = bool(sampling) and state["shuffle seed"] not in (None, sampling.shuffle_seed)  # type: ignore[union-attr]
    if position.steps and is_seeded_apart and position.sampler:
        raise refusal(position.epoch, f"{fault}, whose shuffle has another seed", remedy)
    if position.steps and not plan.source.takes_keys:
        if plan.pool_size or not plan.replay or any(one.has_ended for one in position.places):
            remedy += " or, if it repeats itself and no pool mixes it, pass replay=True"
            raise refusal(
                position.epoch, f"{fault}, and cannot tell what this rank's iterable gave", remedy
            )
        places = tuple(Place(opening=Opening(), made=one.made) for one in position.places)
        position = _with_other_numbers(plan, position)._replace(places=places)
    else:
        position = _with_other_numbers(plan, position)
    if not (sampling and position.sampler):
        return position
    own = set(sampling.generators) if is_seeded_apart else {sampling.seeds_only}
    return position._replace(sampler=_without(own, position.sampler))


def _without(own: set[str], place: SamplerPlace) -> SamplerPlace:
    """It keeps the generators that all ranks must draw alike from, but not the saver's keys."""
    opening, lead, latest = (
        Saved({name: text for name, text in saved.items() if name not in own})
        for saved in (place.opening, place.lead, place.latest)
    )
    return place._replace(
        cursor=place.cursor._replace(checksum=0),
        given=None,
        opening=opening,
        lead=lead,
        latest=latest,
        before=place.before and _without(own, place.before),
    )


def _with_other_numbers(plan: Plan, position: Position) -> Position:
    """For workers that must not draw what the saved ones have drawn, or will."""
    base = position.base_seed
    if base is not None:
        base = mixed_seed(base, plan.job_rank[0], position.epoch, position.delivered)
    return position._replace(places=(), base_seed=base)
