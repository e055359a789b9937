"""The very draws of torch's two default samplers, without a Python integer for each."""

import concurrent.futures
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from shmres.values.convert import Array

_LONG = 1 << 20  # samples, from which torch's own shuffle takes much memory and time
_RUN = 1 << 16


def draw_seed(generator: torch.Generator | None) -> int:
    device = generator.device if generator else None
    return int(
        torch.empty((), dtype=torch.int64, device=device).random_(generator=generator).item()
    )


def lean(sampler: Any) -> Any:
    """A long shuffle takes 4 bytes a sample, and signal handlers still run while it is made."""
    is_long = _is_a_shuffle(sampler) and len(sampler.data_source) >= _LONG
    return _LongShuffle(sampler) if is_long else sampler


def in_arrays(sampler: Any) -> Callable[[Callable[[], int]], Iterator[Array]] | None:
    is_known = type(sampler) is data.SequentialSampler or _is_a_shuffle(sampler)
    return functools.partial(_arrays, sampler) if is_known else None


def _is_a_shuffle(sampler: Any) -> bool:
    return (
        type(sampler) is data.RandomSampler
        and not sampler.replacement
        and (sampler.generator is None or sampler.generator.device.type == "cpu")
        and 0 < len(sampler.data_source) < 2**31
    )


def _rounds(sampler: Any) -> Iterator[Array]:
    length = len(sampler.data_source)
    if type(sampler) is data.SequentialSampler:
        yield from (np.arange(at, min(at + _LONG, length)) for at in range(0, length, _LONG))
        return
    generator = sampler.generator or torch.Generator().manual_seed(draw_seed(None))
    for _ in range(sampler.num_samples // length):
        yield _shuffled(length, generator)
    # The dataset may have grown by now. Even for a rest of 0, torch draws from a given generator.
    if (rest := sampler.num_samples % length) or generator is sampler.generator:
        yield _shuffled(length, generator)[:rest]


def _shuffled(length: int, generator: torch.Generator) -> Array:
    shuffle = functools.partial(torch.randperm, length, generator=generator, dtype=torch.int32)
    order: Array = (_in_a_thread(shuffle) if length >= _LONG else shuffle()).numpy()
    return order


def _arrays(sampler: Any, next_size: Callable[[], int]) -> Iterator[Array]:
    held: Array = np.zeros(0, np.int64)
    for order in _rounds(sampler):
        order = np.concatenate([held, order]) if len(held) else order
        start = 0
        while (stop := start + next_size()) <= len(order):
            yield order[start:stop].astype(np.int64)
            start = stop
        held = order[start:].astype(np.int64)
        del order
    yield held


@dataclasses.dataclass
class _LongShuffle:
    sampler: data.RandomSampler

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[int]:
        for order in _rounds(self.sampler):
            for start in range(0, len(order), _RUN):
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
