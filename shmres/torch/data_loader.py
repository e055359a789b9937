"""DataLoader: torch's own, on shmres's workers and with the options of `shmres.Loader`."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, Self, TypeVar

import torch
from torch.utils import data

from shmres.errors import InvalidArgumentError
from shmres.loader.engine import Engine
from shmres.loader.generators import Counters
from shmres.loader.loader import Loader
from shmres.loader.plan import Plan, checked_context, checked_seed, checked_timeout, worker_count
from shmres.loader.position import Position
from shmres.loader.sources import Source, as_source
from shmres.store import arguments
from shmres.torch import internals
from shmres.torch.collate import collate_leniently
from shmres.torch.frameworks import hosting
from shmres.torch.frameworks.samplers import given_back, show_sampler
from shmres.torch.groups import first_ranks_seed, has_group
from shmres.torch.iterator import stock_settings
from shmres.torch.ranks import GuessedCount, JobRanks, guessed_workers
from shmres.torch.samplers import with_counters
from shmres.torch.shuffles import draw_seed

T_co = TypeVar("T_co", covariant=True)

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Plan)}


@dataclasses.dataclass
class _Extras:
    """What a DataLoader has beyond torch's attributes, under one name that subclasses leave be."""

    keywords: dict[str, Any]
    """Those that go into its plans as they are, and are not at their defaults."""
    source: Source | None
    """A reader or a function. A dataset is looked up anew for each epoch."""
    shuffle: bool
    remainder: str | None
    ranks: JobRanks
    has_own_seed: bool
    has_own_order: bool
    has_sampler: bool
    is_unsplit: bool
    has_own_prefetch: bool
    torchs_sampler: Any
    """The index sampler that torch made, if another is shown in its place."""
    counters: dict[int, Counters] = dataclasses.field(default_factory=dict)


class DataLoader(hosting.Hosted, data.DataLoader[T_co], Loader):
    """torch's DataLoader, with the same batches and random numbers, on workers that heal.

    >>> from shmres.torch import DataLoader
    >>> list(DataLoader(range(5), batch_size=2, num_workers=2))
    [tensor([0, 1]), tensor([2, 3]), tensor([4])]

    It also resumes, as torchdata's StatefulDataLoader does, and takes the sources and the keywords
    of `shmres.Loader`, and these:

    - `distributed`: True splits the source over the job's ranks. False says that it is this rank's
      own, so that no framework splits it.
    - `group`: the process group to split it over. Ranks of the other groups get the same batches.
    - `remainder`: what to do when the source does not divide evenly. `"repeat"` or `"drop"`
      samples, for equal steps on every rank, or leave it `"uneven"`, for every sample exactly
      once. The default is `"repeat"` when shuffling, else `"uneven"`.
    """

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
        sample_timeout: float | None = None,
        max_skipped: int | None = None,
        group: Any = None,
    ) -> None:
        if unknown := internals.what_is_unknown():
            message = f"shmres may differ from torch {torch.__version__}, as {unknown}"
            warnings.warn(f"{message}; upgrade shmres", RuntimeWarning, stacklevel=2)
        keywords = {
            "shuffle_buffer": shuffle_buffer,
            "deterministic": deterministic,
            "transform": transform,
            "records_transform": records_transform,
            "pad_fields": pad_fields,
            "pad_value": pad_value,
            "return_lengths": return_lengths,
            "replay": replay,
            "snapshot_every_n_steps": snapshot_every_n_steps,
            "sample_timeout": sample_timeout,
        }
        keywords = {name: one for name, one in keywords.items() if one is not _DEFAULTS[name]}
        if max_skipped is not None:  # Even 0 overrules that of `install()`.
            keywords["max_skipped"] = max_skipped
        is_iterable = isinstance(dataset, data.IterableDataset)
        is_indexed = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
        is_map = is_indexed and not is_iterable
        if given_back(batch_sampler):
            if is_map:
                distributed, group = False, None
            else:
                batch_size, batch_sampler = batch_sampler.batch_size, None  # type: ignore[union-attr]
        has_sampler = sampler is not None or batch_sampler is not None
        source = None if is_map or is_iterable else _other_source(dataset, has_sampler)
        if has_sampler and distributed:
            _refuse("a sampler sets the order, so it excludes distributed=True")
        is_pipe = isinstance(dataset, data.IterDataPipe) and shuffle_buffer is None
        ranks = JobRanks(bool(distributed), group)
        is_guessed = num_workers is None or type(num_workers) is GuessedCount
        workers = guessed_workers() if is_guessed else worker_count(num_workers, 1)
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
                checked_timeout(timeout) or 0,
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
        checked_context(self.multiprocessing_context)
        is_pooled = is_iterable and shuffle and not is_pipe
        asks_for_ours = source or is_pooled or distributed or deterministic or seed is not None
        has_own_order = bool(asks_for_ours) and not has_sampler
        self._shmres_extras = _Extras(
            keywords,
            source,
            bool(shuffle) and not is_pipe,
            remainder,
            ranks,
            has_own_seed=seed is not None,
            has_own_order=has_own_order,
            has_sampler=has_sampler,
            is_unsplit=distributed is not None or source is not None,
            has_own_prefetch=prefetch_factor is not None,
            torchs_sampler=internals.index_sampler(self) if has_own_order else None,
        )
        # Frameworks rebuild a loader from those of its attributes that are named as its arguments.
        given = {"seed": seed, "distributed": distributed, "remainder": remainder, "group": group}
        vars(self).update({name: one for name, one in given.items() if one is not None}, **keywords)
        self._shmres_plan()  # refuses what does not go together
        if seed is not None or has_own_order or deterministic:
            seed = draw_seed(generator) if seed is None else checked_seed(seed)
            if ranks.has_twins and not self._shmres_extras.has_own_seed:
                seed = first_ranks_seed(seed)
        self._shmres_engine = Engine(seed)
        show_sampler(self)
        if distributed and has_group():
            self._shmres_engine.agree(self._shmres_agreed_plan())

    def __copy__(self) -> Self:
        """It starts workers of its own."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _iterator=None)
        twin._shmres_extras = copy.copy(self._shmres_extras)
        twin._shmres_engine = copy.deepcopy(self._shmres_engine)
        return twin

    def __len__(self) -> int:
        if self._shmres_extras.source or len(self._shmres_extras.ranks.guess()) > 1:
            return self._shmres_plan().batch_count()
        return super().__len__()

    def state_dict(self) -> dict[str, Any]:
        """Which samples `next()` has returned. With `distributed=True`, every rank must call it.

        It is plain data, unless the states of your own sampler or dataset are not.
        """
        return hosting.state_of(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Have the next `iter()` give the rest of the saved epoch."""
        if state or not isinstance(state, dict):  # torchdata's takes {} for no state.
            hosting.load(self, state)

    def check_worker_number_rationality(self) -> None:
        """Workers beyond the CPUs cost no shared memory here, so there is nothing to warn of."""

    def _get_iterator(self) -> Any:
        cls = hosting.iterator_class(self)
        return cls(self, self._shmres_engine, DataLoader._shmres_agreed_plan)

    def _shmres_state_at(
        self, position: Position | None, *, is_alone: bool = False
    ) -> dict[str, Any]:
        plan = self._shmres_agreed_plan()
        return self._shmres_engine.state_dict(plan, position, is_alone=is_alone)

    def _shmres_agreed_plan(self) -> Plan:
        """Every rank must ask for the first."""
        ranks = self._shmres_extras.ranks
        ranks.find()
        if type(self.num_workers) is GuessedCount and has_group():
            self.num_workers = ranks.agreed_workers()
        plan = self._shmres_plan()
        is_iterable = isinstance(self.dataset, data.IterableDataset)
        splits_itself = plan.workers or isinstance(self.dataset, data.IterDataPipe)
        if len(plan.ranks) > 1 and is_iterable and not splits_itself:
            _refuse("an IterableDataset is split by get_worker_info(), so give it num_workers")
        if ranks.has_twins and (plan.pool_size or not plan.in_order):
            _refuse(
                "the order of a shuffle pool or of in_order=False depends on timing, so the ranks "
                "outside its group would get other batches; use deterministic=True, in order"
            )
        return plan

    def _shmres_plan(self) -> Plan:
        extras = self._shmres_extras
        stock = stock_settings(self, extras.torchs_sampler)
        source, ranks = extras.source or stock["source"], extras.ranks.guess()
        framework = dataclasses.replace(stock["framework"], source=source)
        if extras.ranks.is_distributed:
            stock["job_rank"] = rank, count = ranks.rank, len(ranks)
            if self.num_workers:  # They are numbered through the whole job.
                rank, count = 0, 1
            framework = dataclasses.replace(framework, rank=rank, ranks=count)
        if not source.takes_keys:
            stock.pop("max_skipped", None)
        sampling = dataclasses.replace(
            with_counters(stock["sampling"], extras.counters),
            is_given=extras.has_sampler,
            is_saved=True,
        )
        is_pooled = extras.shuffle and not source.takes_keys
        own = {
            "source": source,
            "collate": _collation(self.collate_fn, extras, is_pooled=is_pooled),
            "framework": framework,
            "sampling": None if extras.source or is_pooled or len(ranks) > 1 else sampling,
            "has_own_order": extras.has_own_order,
            "has_own_seeds": extras.has_own_order or extras.has_own_seed,
            "shuffle": extras.shuffle,
            "ranks": ranks,
            "asked_remainder": extras.remainder,
            "snapshot_share": 1.0,
            "may_run_ahead": stock["may_run_ahead"] and not extras.has_own_prefetch,
        }
        return Plan(**stock | extras.keywords | own)


def _collation(collate_fn: Any, extras: _Extras, *, is_pooled: bool) -> Any:
    """None makes columns, which padding, readers, functions and pools need."""
    if collate_fn is not data.default_collate:
        return collate_fn
    is_padded = extras.keywords.get("pad_fields", ()) not in ((), [])
    if extras.source or is_pooled or is_padded or extras.keywords.get("return_lengths"):
        return None
    return collate_leniently


def _other_source(dataset: Any, has_sampler: bool) -> Source | None:
    if has_sampler:
        _refuse("a sampler needs a map-style dataset")
    return as_source(dataset)


def _has_samples(dataset: Any, shuffle: bool | None) -> bool:
    """torch refuses to shuffle none. It asks for the length only if it is to shuffle."""
    if shuffle and not hasattr(dataset, "__len__"):
        _refuse("a map-style dataset needs __len__, or a sampler")
    return not shuffle or len(dataset) > 0


def _refuse(reason: str) -> NoReturn:
    raise InvalidArgumentError(f"DataLoader: {reason}")
