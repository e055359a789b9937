"""A state that holds every rank's, for frameworks that keep only one rank's."""

from typing import Any

from shmres.torch.groups import gather, rank_in_group

_KEY = "of every rank"


def with_every_ranks(state: dict[str, Any], own_keys: tuple[str, ...]) -> dict[str, Any]:
    """Every rank must call it. A distributed loader's states differ only in `own_keys`."""
    if rank_in_group()[1] == 1:
        return state
    is_shared = len(state["nodes of ranks"]) > 1
    return state | {_KEY: gather({key: state[key] for key in own_keys} if is_shared else state)}


def first_ranks(state: dict[str, Any]) -> dict[str, Any]:
    """Every rank must call it. Their results pickle to the same bytes."""
    first: dict[str, Any] = gather(state if rank_in_group()[0] == 0 else None)[0]
    return first


def this_ranks(state: Any) -> Any:
    """With another number of ranks, all get that of the rank that saved it."""
    rank, ranks = rank_in_group()
    if isinstance(state, dict) and len(state.get(_KEY, ())) == ranks:
        return state | state[_KEY][rank]
    return state
