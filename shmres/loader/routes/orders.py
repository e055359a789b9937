"""The keys of an epoch's batches, from a sampler or from the seed."""

import array
import itertools
import warnings
import zlib
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np

from shmres.loader import generators
from shmres.loader.bookmark import is_stateful, load_part, opened, take_snapshot
from shmres.loader.config import Config, Sampling
from shmres.loader.gathering import Gathering
from shmres.loader.permutation import Permutation
from shmres.loader.progress import Progress, SamplerPlace
from shmres.loader.sources import RecordFiles
from shmres.loader.sources.fetcher import tell_epoch

Order = tuple[Any, int, SamplerPlace]
"""A batch's keys, how many samples those are, and where the sampler stands after them."""

_NOWHERE = SamplerPlace()
_OF_A_STREAM: Order = None, 0, _NOWHERE


class SeededOrders:
    """A function of the seed and the epoch."""

    def __init__(self, config: Config, progress: Progress, seed: int) -> None:
        self._source, self._length = config.source, config.length or 0
        self._spans = None if config.is_stream else config.spans(progress.place.delivered)
        self._files = self._shuffled = self._gathered = None
        if config.gathers:
            self._gathered = Gathering(config, progress, seed).keys()
        elif isinstance(config.source, RecordFiles) and not config.recipe.deterministic:
            self._files = config.source.pieces(None)
        elif config.shuffle and self._spans:
            self._shuffled = Permutation(self._length, seed, progress.epoch)

    def draw_seeds(self) -> None:
        pass

    def start(self, *, has_workers: bool, are_new: bool) -> None:
        pass

    def get_ready(self) -> bool:
        """Do a little of what must come before the first order, and say whether all is done."""
        return self._shuffled is None or self._shuffled.advance()

    def next(self) -> Order | None:
        if self._spans is None:
            return _OF_A_STREAM
        if (span := next(self._spans, None)) is None:
            return None
        keys: Any
        if self._gathered:
            keys = next(self._gathered)
        elif isinstance(self._source, RecordFiles) and self._files:
            keys = [(cut.index, cut.size) for cut in self._source.cuts(self._files, span)]
        else:
            positions = np.arange(span.start, span.stop) % self._length
            keys = (self._shuffled.order[positions] if self._shuffled else positions).tolist()
        return keys, len(span), _NOWHERE


class SampledOrders:
    """A sampler's. Its calls, and the draws between them, come in the very order of torch's."""

    def __init__(
        self, config: Config, sampling: Sampling, progress: Progress, *, is_first: bool = False
    ) -> None:
        """`is_first` if no epoch has come before."""
        self._is_first = is_first
        self._sampling, self._progress, self._recipe = sampling, progress, config.recipe
        self._snapshot_every = config.snapshot_every
        self._is_resumed = bool(progress.generators)
        self._iterator: Iterator[Any] | None = None
        self._place = progress.place.sampler
        self._unsaved = config.snapshot_every  # A new sampler could not tell where this began.
        self._was_asked = self._has_state = False
        self._first: list[Order | None] = []

    def draw_seeds(self) -> None:
        """Before there are workers."""
        progress, sampling = self._progress, self._sampling
        if progress.worker_seed is None:
            progress.shared_seed = sampling.share_seed()
            self._open()
            progress.worker_seed = sampling.draw_seed()
            self._note_draws()

    def start(self, *, has_workers: bool, are_new: bool) -> None:
        """`are_new` if the seeds were drawn for this epoch."""
        if self._is_resumed:
            self._resume()
        elif has_workers:
            self._open()
            shared_seed = self._sampling.share_seed()
            if not are_new:
                self._progress.shared_seed = shared_seed

    def get_ready(self) -> bool:
        return True

    def next(self) -> Order | None:
        if self._first:
            return self._first.pop()
        if self._sampling.sampler is None:
            return _OF_A_STREAM
        if not self._was_asked:
            self._before_first()
        assert self._iterator is not None
        keys: Any
        if group := self._sampling.group:
            keys = list(itertools.islice(self._iterator, group))
            drawn = size = len(keys)
            if size == 0 or (size < group and self._sampling.drops_short_group):
                self._iterator = iter(())  # One that is its own iterator might start again.
                return None
        else:
            if (keys := next(self._iterator, self)) is self:
                return None
            keys = keys if self._recipe.is_batched else [keys]
            keys = list(keys) if type(keys) is list else keys  # The sampler may use it again.
            drawn, size = 1, len(keys) if isinstance(keys, Sized) else 1
        snapshot, since, checksum = self._place
        self._place = SamplerPlace(snapshot, since + drawn, _checksum(keys, checksum))
        # Past its end, a sampler's state may already be that of its next epoch.
        if self._has_state and drawn == (group or 1):
            self._take_snapshot()
        return keys, size, self._place

    def run_out(self) -> None:
        """Leave the sampler of a finished epoch as that epoch left it."""
        told = sampler_epoch(self._sampling)
        with generators.globals_kept():
            self._resume()
            while self._sampling.sampler is not None and self.next():
                pass
        if told not in (None, self._progress.sampler_epoch, 0):
            tell_samplers(self._sampling, told)

    def _take_snapshot(self) -> None:
        self._unsaved += 1
        if 0 < self._snapshot_every <= self._unsaved:
            self._unsaved = 0
            if snapshot := take_snapshot(self._sampling.sampler, self._iterator):
                self._place = SamplerPlace(snapshot, 0)

    def _open(self) -> None:
        """A batch sampler asks for its sampler's iterator only with the first batch."""
        sampling, progress = self._sampling, self._progress
        progress.generators = [generators.save(sampling.generators)]
        progress.sampler_epoch = sampler_epoch(sampling)
        if self._is_first and self._snapshot_every:
            self._place = SamplerPlace(take_snapshot(sampling.sampler))
            progress.place = progress.place._replace(sampler=self._place)
        if sampling.sampler is not None and not sampling.group:
            self._iterator = iter(sampling.sampler)

    def _note_draws(self) -> None:
        saved, now = self._progress.generators, generators.save(self._sampling.generators)
        saved[1:] = [{name: text for name, text in now.items() if saved[0].get(name) != text}]

    def _before_first(self) -> None:
        sampling = self._sampling
        self._note_draws()
        if sampling.group and sampling.sampler is not None:
            self._progress.sampler_epoch = sampler_epoch(sampling)
            self._iterator = iter(sampling.sampler)
        self._note_iterator()

    def _note_iterator(self) -> None:
        self._was_asked = True
        self._has_state = is_stateful(self._sampling.sampler) or is_stateful(self._iterator)

    def _resume(self) -> None:
        sampling, progress = self._sampling, self._progress
        first, later = progress.generators[0], progress.generators[0] | progress.generators[-1]
        with generators.globals_kept():
            generators.restore(later if sampling.group else first, sampling.generators)
            if sampling.sampler is None:
                return
            if progress.sampler_epoch is None or progress.sampler_epoch != sampler_epoch(sampling):
                tell_samplers(sampling, progress.samplers_told)
            states = opened(self._place.snapshot)
            load_part(states, "whole", sampling.sampler)
            self._iterator = iter(sampling.sampler)
            if not sampling.group:
                generators.restore(later, sampling.generators)
            load_part(states, "iterator", self._iterator)
            self._note_iterator()
            self._skip(itertools.islice(self._iterator, self._place.since))
            self._first.append(self.next())  # A sampler may draw only when it is first asked.

    def _skip(self, drawn: Iterator[Any]) -> None:
        checksum, gives_batches = 0, self._recipe.is_batched and not self._sampling.group
        for keys in drawn if gives_batches else iter(lambda: [*itertools.islice(drawn, 4096)], []):
            checksum = _checksum(keys, checksum)
        if self._place.checksum not in (0, checksum):
            warnings.warn(
                f"Loader: the sampler, a {type(self._sampling.sampler).__name__}, does not repeat "
                f"the order of the saved epoch, so some samples will come twice and others not at "
                f"all; give it state_dict() and load_state_dict(), or have it draw each epoch "
                f"afresh, from the epoch's number or a random generator",
                RuntimeWarning,
                stacklevel=1,
            )


def _checksum(keys: Any, so_far: int) -> int:
    """It does not depend on how keys are cut into batches."""
    try:
        return zlib.crc32(array.array("q", keys if type(keys) is list else keys.tolist()), so_far)
    except (AttributeError, TypeError, OverflowError):
        return so_far


def sampler_epoch(sampling: Sampling) -> int | None:
    epochs = (getattr(part, "epoch", None) for part in sampling.parts if hasattr(part, "set_epoch"))
    return next((epoch for epoch in epochs if type(epoch) is int), None)


def tell_samplers(sampling: Sampling, epoch: int | None) -> None:
    for part in sampling.parts:
        tell_epoch(part, epoch)


Orders = SeededOrders | SampledOrders
