"""torch's samplers as the engine's orders."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import data

from shmres.loader.generators import Counters, is_generator
from shmres.loader.own_states import is_stateful
from shmres.loader.plan import Sampling
from shmres.torch.dealing import dealing_of
from shmres.torch.frameworks.samplers import Unsplit, traits_of
from shmres.torch.groups import has_group
from shmres.torch.shuffles import draw_seed, in_arrays, lean
from shmres.torch.workers import seed_data_pipe

_SHUFFLES = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
_DRAWN_AT_ONCE = range, data.SequentialSampler, data.DistributedSampler, data.WeightedRandomSampler


def sampling_of(loader: Any, index_sampler: Any) -> Sampling:
    sampler, group = index_sampler, None
    if type(sampler) is data.BatchSampler and loader.batch_sampler is not None:
        sampler, group = index_sampler.sampler, index_sampler.batch_size
    while isinstance(sampler, Unsplit):
        sampler = sampler.sampler
    parts = list(_wrapped_by(sampler))
    held = [value for part in parts for value in getattr(part, "__dict__", {}).values()]
    found = {id(one): one for one in (loader.generator, *held) if is_generator(one)}.values()
    named = {str(n): one for n, one in enumerate(found) if one is not torch.default_generator}
    repeats, is_one_shuffle = traits_of(parts)
    shuffles = [part.generator or torch for part in parts if type(part) in _SHUFFLES]
    return Sampling(
        None if isinstance(loader.dataset, data.IterableDataset) else lean(sampler),
        group,
        bool(group and index_sampler.drop_last),
        parts,
        named,
        functools.partial(draw_seed, loader.generator),
        _SharedSeeds(loader.dataset, loader.generator),
        repeats=repeats,
        seeds_only="0" if loader.generator and all(x is not loader.generator for x in held) else "",
        shuffle_seed=shuffles[0].initial_seed() if shuffles and not is_one_shuffle else None,
        dealing=dealing_of(sampler),
        is_unseen=_is_unseen(sampler),
        in_arrays=in_arrays(sampler),
        group_now=_group_now(loader, index_sampler) if group else None,
    )


def _group_now(loader: Any, batch_sampler: Any) -> Callable[[], int] | None:
    """torch reads it for each batch. With workers, a kill could change when it is read."""
    is_fixed = loader.num_workers or batch_sampler.drop_last
    return None if is_fixed else functools.partial(getattr, batch_sampler, "batch_size")


def with_counters(sampling: Sampling, known: dict[int, Counters]) -> Sampling:
    """For samplers that have no other way to tell how far they have got. `known` is kept."""
    named = dict(sampling.generators)
    for number, part in enumerate(() if sampling.repeats else sampling.parts):
        if (own := getattr(part, "__dict__", None)) and not (
            hasattr(part, "set_epoch") or is_stateful(part)
        ):
            if number not in known or known[number].own is not own:
                known[number] = Counters(own)
            named[f"counters {number}"] = known[number]
    return dataclasses.replace(sampling, generators=named)


def _is_unseen(sampler: Any) -> bool:
    """Not a SubsetRandomSampler, which looks into the program's indices at each draw."""
    if type(sampler) is data.RandomSampler:  # It draws from a given generator again, at its end.
        return sampler.generator is None
    return type(sampler) in _DRAWN_AT_ONCE


def _wrapped_by(sampler: Any, depth: int = 0) -> Iterator[Any]:
    if sampler is not None and depth < 8:
        yield sampler
        for name in ("batch_sampler", "sampler"):
            yield from _wrapped_by(getattr(sampler, "__dict__", {}).get(name), depth + 1)


@dataclasses.dataclass
class _SharedSeeds:
    """A DataPipe shuffles alike in all workers and ranks, which then take different parts."""

    dataset: Any
    generator: torch.Generator | None

    def __call__(self) -> int | None:
        if not isinstance(self.dataset, data.IterDataPipe):
            return None
        seed = torch.tensor(draw_seed(self.generator))
        if has_group():
            dist.broadcast(seed, src=0, group=_gloo_group(dist.group.WORLD))
        seed_data_pipe(self.dataset, int(seed))
        return int(seed)


@functools.lru_cache(1)
def _gloo_group(world: object) -> Any:
    return dist.new_group(backend="gloo")
