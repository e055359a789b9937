"""States of formats 1 and 2, as positions that finish their epoch with the same samples."""

import base64
import json
from typing import Any

from shmres.loader import generators
from shmres.loader.generators import Saved, Seeds, mixed_seed
from shmres.loader.log import Log
from shmres.loader.own_states import States
from shmres.loader.place import Opening, Place, Snapshot
from shmres.loader.plan import Plan
from shmres.loader.position import Cursor, Marks, Position, SamplerPlace, Span
from shmres.loader.ranks import Ranks
from shmres.loader.saved import parts

_ALL = 2**62  # draws, which a sampler that had ended its epoch will not reach


def converted(plan: Plan, state: Any) -> dict[str, Any]:
    """In today's format."""
    is_sampled = state["order"] == "sampled"
    order = {"permuted": "shuffled", "sampled": "shuffled" if state.get("shuffle") else "fixed"}
    olds = state["parts"] if state["format"] > 1 else [{}] * len(state["delivered"])
    convert = _sampled if is_sampled else _seeded
    positions = [convert(plan, state, old, rank) for rank, old in enumerate(olds)]
    packed = [parts.pack(parts.Part(position, state.get("types"))) for position in positions]
    delivered = [position.delivered for position in positions]
    return {"batch_size": 0, "saved by": 0, "shuffle seed": None, "contents": "", **state} | {
        "order": order.get(state["order"], state["order"]),
        "delivered": delivered,
        "parts": packed,
    }


def saved_generators(old: dict[str, str]) -> Saved:
    """torch's were base64, and the others JSON."""

    def state_in(text: str) -> Any:
        if not text.startswith(("[", "{")):
            return base64.b64decode(text)
        state = json.loads(text)
        return state if isinstance(state, dict) else (state[0], tuple(state[1]), state[2])

    return Saved({name: generators.as_text(state_in(text)) for name, text in old.items()})


def _seeded(plan: Plan, state: Any, old: dict[str, Any], rank: int) -> Position:
    seed, epoch, delivered = state["seed"], state["epoch"], state["delivered"][rank]
    if plan.pool_size and not plan.source.takes_keys:  # It did not say which, so it starts over.
        return Position(0, told=old.get("told_epoch"))
    ranks = Ranks(rank, tuple(state["nodes of ranks"]))
    share = ranks.share(plan.length or 0, state["remainder"], range(rank, rank + 1))
    position = _counted(plan, old, delivered, plan.batch_size, len(share))
    places = position.places
    if not plan.source.takes_keys and plan.workers:  # It is rerun, so it needs its old seeds.
        places = tuple(
            place._replace(seeds=Seeds.mixed(seed, epoch, 0, rank * plan.slots + slot))
            for slot, place in enumerate(places or [Place()] * plan.slots)
        )
    return position._replace(
        places=places,
        marks=Marks(state["marks"][rank]),
        base_seed=mixed_seed(seed, epoch, delivered),
        shared_seed=mixed_seed(seed, epoch),
    )


def _sampled(plan: Plan, state: Any, old: dict[str, Any], rank: int) -> Position:
    group = (plan.sampling and plan.sampling.group) or 1
    gives_batches = state.get("sampler") == "of batches"
    previous = old.get("previous", {})
    before = _sampler(previous, 0, gives_batches)._replace(asked=_ALL) if previous else None
    if not old.get("generators"):
        places = tuple(
            one.for_next_epoch() for one in _places(plan, previous) if plan.keeps_workers
        )
        base = previous.get("worker_seed") if plan.persistent else None
        told = old.get("told_epoch")
        return Position(
            0, places=places, sampler=SamplerPlace(before=before), base_seed=base, told=told
        )
    delivered = state["delivered"][rank]
    reached = old.get("steps", 0) if gives_batches else delivered
    position = _counted(plan, old, reached, group, _ALL)
    sampler = _sampler(old, reached, gives_batches)
    asked = max([reached, *(span.stop for span in position.early)]) + 1
    base = old["worker_seed"]
    if plan.source.takes_keys and (position.steps or old.get("has_old_seed")):
        base = mixed_seed(base, rank, state["epoch"], position.steps)  # or its numbers would repeat
    return position._replace(
        delivered=position.delivered - reached + delivered,
        sampler=sampler._replace(asked=asked, before=before),
        base_seed=base,
        shared_seed=old.get("shared_seed"),
    )


def _counted(plan: Plan, old: dict[str, Any], reached: int, each_step: int, end: int) -> Position:
    """Steps that came early were listed by their numbers."""
    steps = old.get("steps", 0)
    starts = [reached + (step - steps) * each_step for step in sorted(old.get("early", ()))]
    early = tuple(Span(start, min(start + each_step, end)) for start in starts)
    return Position(
        0,
        is_begun=True,
        delivered=reached + sum(stop - start for start, stop in early),
        steps=steps + len(early),
        reached=reached,
        early=early,
        turn=old.get("turn", 0),
        places=_places(plan, old),
        told=old.get("told_epoch"),
    )


def _sampler(old: dict[str, Any], reached: int, gives_batches: bool) -> SamplerPlace:
    states = old.get("sampler")
    anchor = max(reached - old.get("drawn", 0), 0)
    all_saved = [saved_generators(one) for one in old.get("generators", ())] or [Saved()]
    return SamplerPlace(
        Cursor(states and States.of(states), anchor, reached, old.get("checksum", 0)),
        opening=all_saved[0],
        lead=all_saved[-1],
        epoch=old.get("sampler_epoch"),
        gives_batches=gives_batches,
    )


def _places(plan: Plan, old: dict[str, Any]) -> tuple[Place, ...]:
    convert = _place_in_a_dataset if plan.source.takes_keys else _place_in_a_stream
    return tuple(map(convert, old.get("workers", ())))


def _snapshots(old: dict[str, Any]) -> tuple[Snapshot, ...]:
    return () if old["snapshot"] is None else (Snapshot(States.of(old["snapshot"]), made=1),)


def _place_in_a_dataset(old: dict[str, Any]) -> Place:
    return Place(snapshots=_snapshots(old), keys=Log((keys, None) for keys in old["keys"]))


def _place_in_a_stream(old: dict[str, Any]) -> Place:
    """Its batches were counted only from its last snapshot, and had no fingerprint."""
    saved, snapshots = saved_generators(old["generators"] or {}), _snapshots(old)
    return Place(
        generators=saved if old["has_ended"] else Saved(),
        snapshots=snapshots,
        opening=Opening(Saved() if old["has_ended"] else saved),
        made=len(snapshots) + old["since"],
        has_ended=old["has_ended"],
        earlier=(_place_in_a_stream(old["before"]),) if old["before"] else (),
    )
