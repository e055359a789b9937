"""What a loader's ranks settle once: a seed, and a pool for each node."""

import uuid

from shmres.errors import InvalidArgumentError
from shmres.loader.fetchers.stream import CHUNK
from shmres.loader.plan import Plan
from shmres.loader.shuffle_pool import PoolPlan, ShufflePool
from shmres.store.identity import resolve_container
from shmres.workers import lifetimes


def agree(plan: Plan, seed: int | None) -> tuple[int | None, ShufflePool | None]:
    """The first rank's seed, and this node's pool, under a name that no other job has."""
    ranks = plan.ranks
    settings = {
        "length": plan.length,
        "batch_size": plan.batch_size,
        "num_workers": plan.workers,
        "shuffle": plan.shuffle,
        "remainder": plan.remainder,
        "has a pool": plan.pool_size > 0,
    }
    name = resolve_container(""), f"loader {uuid.uuid4().hex}"
    own = settings, plan.shuffle_size, seed, name
    all_settings, sizes, seeds, names = zip(*ranks.gather(own), strict=True)
    for theirs in all_settings:
        if theirs != all_settings[0]:
            raise InvalidArgumentError(
                f"Loader: every rank needs the same arguments, but got "
                f"{all_settings[0]} and {theirs}"
            )
    if len(set(zip(ranks.nodes, sizes, strict=True))) > len(set(ranks.nodes)):
        raise InvalidArgumentError(
            f"Loader: the ranks of a node need the same shuffle_buffer, but got {list(sizes)}"
        )
    if not plan.pool_size:
        return seeds[0], None
    count, (container, shared_name) = len(ranks.local), names[ranks.local.start]
    shape = count, count * plan.slots, len(plan.node_share), register_size(plan)
    with lifetimes.holding_off_exit():
        pool = ShufflePool(PoolPlan(container, shared_name, *shape))
        lifetimes.enrol(pool)
    pool.join_as(ranks.rank - ranks.local.start)
    ranks.gather(None)  # From here on, each can tell whether the others are alive.
    return seeds[0], pool


def register_size(plan: Plan) -> int:
    """Twice what the pool and its workers can hold, and the ranks' batches, so that it has gaps."""
    if plan.source.takes_keys:
        return 0
    return 3 * plan.pool_size + 2 * len(plan.ranks.local) * plan.slots * CHUNK
