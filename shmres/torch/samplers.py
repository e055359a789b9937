"""torch's samplers as the engine's orders."""

import concurrent.futures
import dataclasses
import functools
import threading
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
from shmres.torch.workers import seed_data_pipe

_LONG = 1 << 20  # samples, from which torch's own shuffle takes much memory and time
_RUN = 1 << 16
_SHUFFLES = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler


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
    if _is_long_shuffle(sampler):
        sampler = _LongShuffle(sampler)
    return Sampling(
        None if isinstance(loader.dataset, data.IterableDataset) else sampler,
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
    )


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


def _is_long_shuffle(sampler: Any) -> bool:
    return (
        type(sampler) is data.RandomSampler
        and not sampler.replacement
        and (sampler.generator is None or sampler.generator.device.type == "cpu")
        and _LONG <= len(sampler.data_source) < 2**31
    )


def _wrapped_by(sampler: Any, depth: int = 0) -> Iterator[Any]:
    if sampler is not None and depth < 8:
        yield sampler
        for name in ("batch_sampler", "sampler"):
            yield from _wrapped_by(getattr(sampler, "__dict__", {}).get(name), depth + 1)


def draw_seed(generator: torch.Generator | None) -> int:
    device = generator.device if generator else None
    return int(
        torch.empty((), dtype=torch.int64, device=device).random_(generator=generator).item()
    )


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


@dataclasses.dataclass
class _LongShuffle:
    """RandomSampler's order and draws, in 4 bytes a sample, while signal handlers still run."""

    sampler: data.RandomSampler

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[int]:
        length, generator = len(self.sampler.data_source), self.sampler.generator
        rounds, rest = divmod(self.sampler.num_samples, length)
        # torch shuffles once more even for a rest of 0, which only a shared generator shows.
        counts = [length] * rounds + [rest] * bool(rest or generator is not None)
        if generator is None:
            generator = torch.Generator().manual_seed(draw_seed(None))
        shuffle = functools.partial(torch.randperm, length, generator=generator, dtype=torch.int32)
        for count in counts:
            order = _in_a_thread(shuffle)[:count]
            for start in range(0, count, _RUN):
                yield from order[start : start + _RUN].tolist()
            del order


def _in_a_thread(function: Callable[[], Any]) -> Any:
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result()
