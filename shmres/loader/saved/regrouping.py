"""A state of other ranks or nodes: what is left of its epoch, for these to divide afresh."""

import dataclasses
from typing import Any

import numpy as np

from shmres.loader import marks as bits
from shmres.loader.generators import mixed_seed
from shmres.loader.plan import Plan
from shmres.loader.position import Position, SamplerPlace
from shmres.loader.ranks import Ranks
from shmres.loader.runs import Runs
from shmres.loader.saved import fitting
from shmres.loader.saved.parts import Part
from shmres.values.convert import Array
from shmres.wording import counted

_AS_BEFORE = "resume on the same ranks"


def is_needed(plan: Plan, state: Any, first: Part) -> bool:
    """Nodes matter only to a pool, and to the marks that stand in for one."""
    nodes = tuple(state["nodes of ranks"])
    if len(nodes) != len(plan.ranks) or (nodes != plan.ranks.nodes and plan.shuffle_size):
        return True
    is_split = not plan.source.takes_keys or (plan.sampling and plan.sampling.is_given)
    has_other_ranks = len(nodes) == 1 and first.saver.ranks not in (0, plan.job_rank[1])
    return bool(has_other_ranks and is_split and first.position.is_partway)


def regrouped(plan: Plan, state: Any, parts: list[Part]) -> Position:
    first, count = parts[0].position, max(len(parts), parts[0].saver.ranks)
    saved_on = f"was saved on {counted(count, 'rank')}"
    if len(parts) > 1 and len(plan.ranks) < plan.job_rank[1]:
        fault = f"{saved_on} that shared the epoch, and this loader is private to its rank"
        raise fitting.refusal(first.epoch, fault, "pass distributed=True")
    fresh = Position(first.epoch, told=first.told)
    places = [place for part in parts for place in part.position.places]
    is_cut_short = any(not end.has_ended for place in places for end in place.earlier[-1:])
    is_partway = any(part.position.is_partway for part in parts)
    if not plan.source.takes_keys and (is_partway or is_cut_short):
        fault = f"{saved_on}, and each worker's iterable chose its own samples, which no other can"
        raise fitting.refusal(first.epoch, f"{fault} take over", _AS_BEFORE)
    fitting.warn_of_lost_states(places)
    if not is_partway:
        return fresh
    if not (begun := [part.position for part in parts if part.position.is_begun]):
        raise ValueError("it is partway through an epoch that no rank has begun")
    fitting.check_order(plan, first := begun[0])
    if first.sampler:
        left = _left_by_a_sampler(plan, parts[0], saved_on)
        fresh = fresh._replace(sampler=SamplerPlace(epoch=first.sampler.epoch))
    else:
        left = _left_in_our_order(plan, state, parts, first.left)
    base = mixed_seed(first.base_seed or 0, plan.job_rank[0], first.epoch, len(left))
    spare = next((part.position.spare for part in parts if part.position.spare), None)
    return fresh._replace(
        is_begun=True,
        spare=spare,
        left=left.packed(),
        base_seed=base,
        shared_seed=first.shared_seed,
    )


def _left_by_a_sampler(plan: Plan, part: Part, saved_on: str) -> Runs:
    """Ranks that are in step have had as many samples, so any one's count is enough."""
    position, saver, dealing = part.position, part.saver, plan.sampling and plan.sampling.dealing
    if not (dealing and saver.dealt_order):
        fault = f"{saved_on}, and its sampler does not tell which samples the others have had"
        remedy = f"{_AS_BEFORE}, or from the start use distributed=True or a DistributedSampler"
        raise fitting.refusal(position.epoch, fault, remedy)
    if dealing.order != saver.dealt_order:
        fault = f"is of a sampler {saver.dealt_order}, but this one is {dealing.order}"
        raise fitting.refusal(position.epoch, fault, "make it the same")
    if not saver.is_in_order:
        fault = f"{saved_on} with in_order=False, and cannot tell which batches the others took"
        raise fitting.refusal(position.epoch, fault, _AS_BEFORE)
    divided = _divided(position.left, dealing.length)
    return divided.without(np.array([0]), np.array([position.reached * saver.ranks]))


def _left_in_our_order(plan: Plan, state: Any, parts: list[Part], left: bytes | None) -> Runs:
    nodes, spans = tuple(state["nodes of ranks"]), []
    whole = dataclasses.replace(plan, asked_remainder=state["remainder"]).narrowed_to(left)
    for rank, position in enumerate(part.position for part in parts):
        theirs = dataclasses.replace(whole, ranks=Ranks(rank, nodes))
        fitting.check_position(theirs, position, state)
        if not theirs.shuffle_size:
            spans.append(theirs.share.start + np.array([(0, position.reached), *position.early]))
        elif rank == theirs.ranks.local.start:
            marks = fitting.marks_of_a_pool(theirs, position, state)
            spans.append(theirs.node_share.start + _spans_of(marks.bits, len(theirs.node_share)))
    return _divided(left, plan.length or 0).without(*np.concatenate(spans).T)


def _divided(left: bytes | None, length: int) -> Runs:
    return Runs.of([(0, length)]) if left is None else Runs.unpacked(left, length)


def _spans_of(text: str, count: int) -> Array:
    marks = np.pad(bits.from_text(text, count), 1)
    return np.flatnonzero(marks[1:] != marks[:-1]).reshape(-1, 2)
