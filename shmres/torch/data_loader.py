"""DataLoader: torch's own, on shmres's workers and with the options of `shmres.Loader`."""

import collections
import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NoReturn, Self, TypeVar

import torch
from torch.utils import data

from shmres.errors import InvalidArgumentError
from shmres.loader import options
from shmres.loader.config import Config
from shmres.loader.engine import Engine
from shmres.loader.generators import mixed_seed
from shmres.loader.loader import Loader
from shmres.loader.progress import Progress
from shmres.loader.sources import Dataset, Source, Stream
from shmres.loader.state import is_seeded
from shmres.store import arguments
from shmres.torch import for_accelerate, for_lightning, internals
from shmres.torch.collate import collate_leniently
from shmres.torch.every_rank import this_ranks
from shmres.torch.iterator import LoaderIterator, stock_config
from shmres.torch.pinning import pinning_for
from shmres.torch.ranks import JobRanks, has_group, local_ranks
from shmres.torch.samplers import SeededSampler, SeededShuffle, Unsplit

T_co = TypeVar("T_co", covariant=True)

_Order = Literal["current", "sampled", "seeded"]
"""The loader's order now; or torch's or the seed's, for an epoch that was begun in that one."""


@dataclasses.dataclass
class _Extras:
    """What a DataLoader has beyond torch's attributes, under one name that subclasses leave be."""

    options: options.Options
    source: Source | None
    """A reader or a function. A dataset is looked up anew for each epoch."""
    shuffle: bool
    remainder: str | None
    ranks: JobRanks
    has_own_seed: bool
    has_sampler: bool
    is_unsplit: bool
    is_seeded: bool = False
    """Whether the order is a function of the seed and the epoch, rather than torch's."""
    torchs_sampler: Any = None
    """The index sampler from before it was seeded."""
    loaded: dict[str, Any] | None = None
    """The state that was loaded last, for Lightning."""
    moments: collections.deque[Progress] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=2)
    )
    """Before each of the last batches that Lightning took."""


class DataLoader(data.DataLoader[T_co], Loader):
    """torch's DataLoader, with the same batches and random numbers, on workers that heal.

    >>> from shmres.torch import DataLoader
    >>> list(DataLoader(range(5), batch_size=2, num_workers=2))
    [tensor([0, 1]), tensor([2, 3]), tensor([4])]

    It also resumes, as torchdata's StatefulDataLoader does, and takes the sources and the keywords
    of `shmres.Loader`, and these:

    - `distributed`: True splits the source over the job's ranks. False says that it is this rank's
      own, so that no framework splits it.
    - `remainder`: what to do when the source does not divide evenly. `"repeat"` or `"drop"`
      samples, for equal steps on every rank, or leave it `"uneven"`, for every sample exactly
      once. The default is `"repeat"` when shuffling, else `"uneven"`.
    """

    _is_accelerate_prepared = for_accelerate.PreparedWhenAsked()
    pin_memory_device = for_accelerate.GuardedFromCopying()

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | None = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float | None = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        snapshot_every_n_steps: int | None = 1,
        replay: bool | None = None,
        seed: int | None = None,
        deterministic: bool = False,
        distributed: bool | None = None,
        remainder: str | None = None,
        shuffle_buffer: int | None = None,
        transform: Callable[[Any], Any] | None = None,
        records_transform: Callable[[Any], Any] | None = None,
        pad_fields: Sequence[Any] = (),
        pad_value: Any = 0,
        return_lengths: bool = False,
    ) -> None:
        if unknown := internals.what_is_unknown():
            message = f"shmres may differ from torch {torch.__version__}, as {unknown}"
            warnings.warn(f"{message}; upgrade shmres", RuntimeWarning, stacklevel=2)
        chosen = options.Options(
            shuffle_buffer=shuffle_buffer,
            deterministic=deterministic,
            transform=transform,
            records_transform=records_transform,
            pad_fields=pad_fields,
            pad_value=pad_value,
            return_lengths=return_lengths,
            replay=replay,
            snapshot_every_n_steps=snapshot_every_n_steps,
        )
        is_iterable = isinstance(dataset, data.IterableDataset)
        is_indexed = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
        is_map = is_indexed and not is_iterable
        given_back: Any = batch_sampler
        if isinstance(getattr(given_back, "sampler", None), Unsplit):  # as by Lightning's predict
            if is_map:
                distributed = False
            else:
                batch_size, batch_sampler = given_back.batch_size, None
        has_sampler = sampler is not None or batch_sampler is not None
        source = None if is_map or is_iterable else _other_source(dataset, has_sampler)
        if has_sampler and distributed:
            _refuse("a sampler sets the order, so it excludes distributed=True")
        is_pipe = isinstance(dataset, data.IterDataPipe) and shuffle_buffer is None
        ranks = JobRanks(bool(distributed))
        workers = options.worker_count(num_workers, local_ranks())
        if prefetch_factor is not None:
            arguments.integer("DataLoader", "prefetch_factor", prefetch_factor, 1)
        if batch_size is not None:
            batch_size = arguments.integer("DataLoader", "batch_size", batch_size, 1)
        can_shuffle = is_pipe or (is_map and (has_sampler or _has_samples(dataset, shuffle)))
        try:
            data.DataLoader.__init__(
                self,
                dataset,
                batch_size,
                shuffle if can_shuffle else None,
                sampler,
                batch_sampler,
                workers,
                collate_fn,
                pin_memory,
                bool(drop_last) and (batch_size is not None or batch_sampler is not None),
                options.checked_timeout(timeout) or 0,
                worker_init_fn,
                multiprocessing_context if workers else None,
                generator,
                prefetch_factor=prefetch_factor if workers else None,
                persistent_workers=persistent_workers and workers > 0,
                pin_memory_device=pin_memory_device,
            )
        except ValueError as error:
            raise InvalidArgumentError(f"DataLoader: {error}") from None
        self.in_order = in_order
        self._shmres_engine = Engine(_peek_seed(generator) if seed is None else options.seed(seed))
        self._shmres_extras = _Extras(
            chosen,
            source,
            bool(shuffle) and not is_pipe,
            remainder,
            ranks,
            has_own_seed=seed is not None,
            has_sampler=has_sampler,
            is_unsplit=distributed is not None or source is not None,
        )
        # Frameworks rebuild a loader from those of its attributes that are named as its arguments.
        given = {"seed": seed, "distributed": distributed, "remainder": remainder}
        vars(self).update({name: value for name, value in given.items() if value is not None})
        vars(self).update(chosen.given())
        config = self._shmres_config()
        config.check()
        if source or config.shuffle_size or distributed or deterministic or seed is not None:
            self._use_seeded_order()
        if self._shmres_extras.is_unsplit and not isinstance(self.sampler, data.DistributedSampler):
            self._show_sampler(Unsplit(self.sampler))
        if distributed and has_group():
            self._shmres_engine.agree(self._agreed_config())

    def __iter__(self) -> Any:
        if fit := for_lightning.fit_training_on(self):
            for_lightning.resume_in_fit(self, fit)
        return super().__iter__()

    def __copy__(self) -> Self:
        """It starts workers of its own."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _iterator=None)
        twin._shmres_extras = copy.copy(self._shmres_extras)
        twin._shmres_engine = copy.deepcopy(self._shmres_engine)
        return twin

    def __len__(self) -> int:
        if self._shmres_extras.source or len(self._shmres_extras.ranks.guess()) > 1:
            return self._shmres_config().batch_count()
        return super().__len__()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that `iter()` starts, and tell the sampler and the dataset.

        A state that was just loaded for that epoch is kept. Any other epoch starts whole. Unless a
        sampler was given, the order is from now on a function of the seed and the epoch.
        """
        epoch = options.epoch(epoch)
        self._use_seeded_order()
        self._shmres_engine.set_epoch(self._shmres_config(), epoch)

    def state_dict(self) -> dict[str, Any]:
        """Which samples `next()` has returned. With `distributed=True`, every rank must call it.

        It is plain data, unless the states of your own sampler or dataset are not.
        """
        if fit := for_lightning.fit_training_on(self, "on_save_checkpoint"):
            return for_lightning.state_in_fit(self, fit)
        return self._state_at(None)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Have the next `iter()` give the rest of the saved epoch."""
        if isinstance(state, dict) and not state:  # as torchdata's takes it
            return
        state = this_ranks(state)
        is_sampled = self._shmres_extras.has_sampler or not is_seeded(state)
        config = self._agreed_config("sampled" if is_sampled else "seeded")
        self._shmres_engine.load_state_dict(config, state)
        self._shmres_extras.loaded = state if for_lightning.KEY in state else None
        if not is_sampled:
            self._use_seeded_order()

    def check_worker_number_rationality(self) -> None:
        """Workers beyond the CPUs cost no shared memory here, so there is nothing to warn of."""

    def _get_iterator(self) -> Any:
        is_in_fit = for_lightning.fit_training_on(self)
        cls = for_lightning.RememberingIterator if is_in_fit else LoaderIterator
        return cls(self, self._shmres_engine, DataLoader._epoch_config)

    def _state_at(self, moment: Progress | None) -> dict[str, Any]:
        is_sampled = (
            bool(moment.generators) and not moment.finished
            if moment
            else self._shmres_engine.is_sampled()
        )
        config = self._agreed_config("sampled" if is_sampled else "current")
        return self._shmres_engine.state_dict(config, moment)

    # From attributes to the engine's config.

    def _epoch_config(self) -> Config:
        config = self._agreed_config("sampled" if self._shmres_engine.is_resuming() else "current")
        return dataclasses.replace(config, pinning=pinning_for(self))

    def _agreed_config(self, order: _Order = "current") -> Config:
        self._shmres_extras.ranks.find()
        config = self._shmres_config(order)
        is_iterable = isinstance(self.dataset, data.IterableDataset)
        splits_itself = config.workers or isinstance(self.dataset, data.IterDataPipe)
        if len(config.ranks) > 1 and is_iterable and not splits_itself:
            _refuse("an IterableDataset is split by get_worker_info(), so give it num_workers")
        return config

    def _shmres_config(self, order: _Order = "current") -> Config:
        extras, engine = self._shmres_extras, self._shmres_engine
        stock = stock_config(self, extras.torchs_sampler)
        ranks, sampling = extras.ranks.guess(), stock.sampling
        can_sample = not (extras.source or extras.options.shuffle_buffer or len(ranks) > 1)
        if order == "seeded" or (extras.is_seeded and not (order == "sampled" and can_sample)):
            sampling = None
        elif sampling and extras.has_own_seed:
            draw = functools.partial(mixed_seed, engine.seed, engine.next_epoch)
            sampling = dataclasses.replace(sampling, draw_seed=draw)
        source = extras.source or stock.source
        source = Dataset(self.dataset) if isinstance(source, Dataset) else source
        framework: Any = dataclasses.replace(stock.recipe.framework, source=source)  # type: ignore[type-var]
        if len(ranks) > 1 and self.num_workers:  # Its workers are numbered through the whole job.
            framework = dataclasses.replace(framework, rank=0, ranks=1)
        recipe = extras.options.recipe(
            source,
            self.batch_size or 1,
            self.drop_last,
            _collation(self.collate_fn, extras, source),
            self.num_workers,
            is_batched=stock.recipe.is_batched,
            framework=framework,
        )
        return dataclasses.replace(
            stock,
            recipe=recipe,
            sampling=sampling,
            shuffle=extras.shuffle,
            shuffle_buffer=extras.options.shuffle_buffer,
            ranks=ranks,
            asked_remainder=extras.remainder,
            snapshot_every=extras.options.snapshot_every,
        )

    def _use_seeded_order(self) -> None:
        extras = self._shmres_extras
        if extras.is_seeded or extras.has_sampler:
            return
        extras.is_seeded, extras.torchs_sampler = True, internals.index_sampler(self)
        if not isinstance(self.dataset, data.IterableDataset) and (
            extras.shuffle or extras.is_unsplit
        ):
            cls = SeededSampler if extras.has_own_seed or extras.is_unsplit else SeededShuffle
            sampler = cls(self._shmres_config(), self._shmres_engine, extras.ranks)
            self._show_sampler(Unsplit(sampler) if extras.is_unsplit else sampler)

    def _show_sampler(self, sampler: Any) -> None:
        """torch refuses to have these assigned."""
        batches = self.batch_sampler
        if type(batches) is data.BatchSampler and batches.sampler is self.sampler:
            batches = data.BatchSampler(sampler, batches.batch_size, batches.drop_last)
            # Once it has skipped batches, the Trainer tells the epoch only to this.
            vars(batches)["set_epoch"] = sampler.set_epoch
            vars(self)["batch_sampler"] = batches
        vars(self)["sampler"] = sampler


def _collation(collate_fn: Any, extras: _Extras, source: Source) -> Callable[[Any], Any] | None:
    """None makes columns, which padding, readers, functions and pools need."""
    if collate_fn is not data.default_collate:
        return collate_fn  # type: ignore[no-any-return]
    is_pooled = isinstance(source, Stream) and extras.shuffle
    if extras.source or is_pooled or extras.options.fields or extras.options.return_lengths:
        return None
    return collate_leniently


def _other_source(dataset: Any, has_sampler: bool) -> Source | None:
    if has_sampler:
        _refuse("a sampler needs a map-style dataset")
    return options.as_source(dataset)


def _has_samples(dataset: Any, shuffle: bool | None) -> bool:
    """torch refuses to shuffle none. It asks for the length only if it is to shuffle."""
    if shuffle and not hasattr(dataset, "__len__"):
        _refuse("a map-style dataset needs __len__, or a sampler")
    return not shuffle or len(dataset) > 0


def _peek_seed(generator: torch.Generator | None) -> int:
    """From a copy, so that `torch.manual_seed` repeats a run and nothing is drawn."""
    generator = generator or torch.default_generator
    twin = torch.Generator(generator.device).set_state(generator.get_state())
    return int(torch.empty((), dtype=torch.int64, device=twin.device).random_(generator=twin))


def _refuse(reason: str) -> NoReturn:
    raise InvalidArgumentError(f"DataLoader: {reason}")
