"""torch's samplers as the engine's orders, and the engine's own order as a sampler."""

import concurrent.futures
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import data

from shmres.loader.config import Config, Sampling
from shmres.loader.engine import Engine
from shmres.loader.generators import is_generator
from shmres.loader.progress import Progress
from shmres.loader.routes.orders import SeededOrders
from shmres.torch import callers
from shmres.torch.ranks import JobRanks, has_group
from shmres.torch.workers import seed_data_pipe

_LONG = 1 << 20  # samples, from which torch's own shuffle takes much memory and time
_RUN = 1 << 16


def sampling_of(loader: Any, index_sampler: Any) -> Sampling:
    sampler, group = index_sampler, None
    if type(sampler) is data.BatchSampler and loader.batch_sampler is not None:
        sampler, group = index_sampler.sampler, index_sampler.batch_size
    while isinstance(sampler, Unsplit):
        sampler = sampler.sampler
    parts = list(_wrapped_by(sampler))
    held = [value for part in parts for value in getattr(part, "__dict__", {}).values()]
    generators = {id(one): one for one in (loader.generator, *held) if is_generator(one)}
    if _is_long_shuffle(sampler):
        sampler = _LongShuffle(sampler)
    return Sampling(
        None if isinstance(loader.dataset, data.IterableDataset) else sampler,
        group,
        bool(group and index_sampler.drop_last),
        parts,
        list(generators.values()),
        functools.partial(draw_seed, loader.generator),
        _SharedSeeds(loader.dataset, loader.generator),
    )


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
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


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


class SeededSampler(data.Sampler[int]):
    """This rank's indices in the loader's current epoch, for whoever reads `loader.sampler`."""

    def __init__(self, config: Config, engine: Engine, ranks: JobRanks) -> None:
        self._config, self._engine, self._ranks = config, engine, ranks

    def __len__(self) -> int:
        config = dataclasses.replace(self._config, ranks=self._ranks.guess())
        config.batch_count()  # refuses a source with no length
        return len(config.share)

    def __iter__(self) -> Iterator[int]:
        config = dataclasses.replace(self._config, ranks=self._ranks.find())
        self._engine.agree(config)
        recipe = dataclasses.replace(config.recipe, deterministic=True, drop_last=False)
        config = dataclasses.replace(config, recipe=recipe)
        orders = SeededOrders(config, Progress(self._engine.next_epoch), self._engine.seed)
        while not orders.get_ready():
            pass
        for keys, _, _ in iter(orders.next, None):
            yield from keys

    def set_epoch(self, epoch: int) -> None:
        # Fabric counts from 0 in every run, which would throw away a loaded state.
        if getattr(callers.fabric_wrapper(), "_shmres_engine", None) is not self._engine:
            self._engine.choose_epoch(epoch)

    @property
    def epoch(self) -> int:
        return self._engine.next_epoch


class SeededShuffle(SeededSampler, data.RandomSampler):
    """One whose seed may differ between ranks. By its class, Lightning knows to replace it."""


class Unsplit(data.DistributedSampler[Any]):
    """Another sampler, in the one class that tells frameworks not to split it between ranks."""

    def __init__(self, sampler: Iterable[Any]) -> None:
        self.sampler: Any = sampler

    def __iter__(self) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self.sampler)
        return iterator

    def __len__(self) -> int:
        return len(self.sampler)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def __getattr__(self, name: str) -> Any:
        if name == "sampler" or name.startswith("__"):
            raise AttributeError(name)
        if name == "shuffle" and not hasattr(self.sampler, name):
            return False
        return getattr(self.sampler, name)
