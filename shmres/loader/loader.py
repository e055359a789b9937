"""Loader: its arguments, and the calls that it shares with the DataLoader for torch."""

import dataclasses
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from shmres.errors import InvalidArgumentError
from shmres.loader.engine import Engine
from shmres.loader.plan import (
    Plan,
    checked_context,
    checked_epoch,
    checked_seed,
    checked_timeout,
    worker_count,
)
from shmres.loader.sources import as_source
from shmres.store import arguments
from shmres.values.value_type import refuse_a_table


class _EpochNumber:
    """Not a property, which would keep a subclass from having an attribute of this name."""

    def __get__(self, loader: "Loader | None", cls: type) -> int:
        return self if loader is None else loader._shmres_engine.position.epoch  # type: ignore[return-value]


class Loader:
    """Iterates over batches of numpy arrays that worker processes prepare.

    >>> with shmres.Loader(range(5), batch_size=2, num_workers=2) as loader:
    ...     [batch.tolist() for batch in loader]
    [[0, 1], [2, 3], [4]]

    - `source`: a map-style dataset, a `FixedLengthRecordReader`, or a function
      `(worker, num_workers) -> iterable of samples`. A killed worker is replaced, and the batches
      are those of the unbroken run. An iterable without `state_dict()` is rerun for that.
    - `num_workers`: None is the available CPUs; 0 works in this process.
    - `shuffle`: permutes a dataset. The other sources are mixed through `shuffle_buffer`.
    - `seed`: of the shuffle, and of the workers' random numbers. None draws one.
    - `deterministic`: fix the order, and each sample's random state, by the seed and the epoch.
    - `transform` maps a sample; `records_transform` maps a reader's `Records` to a batch.
    - `collate_fn` makes a batch of a list of samples, in a worker. It may return whatever pickles.
    - `pad_fields`: the keys of arrays that vary in size, to be padded with `pad_value`.
      `return_lengths` makes each item `(batch, {field: lengths})`.
    - `in_order=False` gives whichever batch is ready first.
    - `timeout`: the seconds to wait for a batch before `DeadlineExceededError`.
    - `sample_timeout`: the seconds on one sample after which a worker is killed and replaced.
    - `max_skipped`: how many samples to leave out that raise, or kill or hang three workers.
    """

    # Its private names say "shmres", so that those of a subclass of DataLoader cannot meet them.
    epoch = _EpochNumber()
    """The epoch that is under way or, if none is, the one that `iter()` will start."""

    def __init__(
        self,
        source: Any,
        batch_size: int,
        *,
        num_workers: int | None = None,
        shuffle: bool = False,
        shuffle_buffer: int | None = None,
        seed: int | None = None,
        deterministic: bool = False,
        drop_last: bool = False,
        transform: Callable[[Any], Any] | None = None,
        records_transform: Callable[[Any], Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pad_fields: Sequence[Any] = (),
        pad_value: Any = 0,
        return_lengths: bool = False,
        replay: bool | None = None,
        snapshot_every_n_steps: int | None = 1,
        prefetch_factor: int = 2,
        in_order: bool = True,
        timeout: float | None = None,
        multiprocessing_context: Any = None,
        sample_timeout: float | None = None,
        max_skipped: int = 0,
    ) -> None:
        refuse_a_table("Loader", source)
        self._settings = plan = Plan(
            source=as_source(source),
            batch_size=arguments.integer("Loader", "batch_size", batch_size, 1, 2**24),
            drop_last=drop_last,
            collate=collate_fn,
            transform=transform,
            records_transform=records_transform,
            pad_fields=pad_fields,
            pad_value=pad_value,
            return_lengths=return_lengths,
            shuffle=bool(shuffle),
            shuffle_buffer=shuffle_buffer,
            deterministic=deterministic,
            workers=worker_count(num_workers, 1),
            context=checked_context(multiprocessing_context),
            prefetch=arguments.integer("Loader", "prefetch_factor", prefetch_factor, 1),
            in_order=in_order,
            timeout=checked_timeout(timeout),
            replay=replay,
            snapshot_every_n_steps=snapshot_every_n_steps,
            sample_timeout=sample_timeout,
            max_skipped=max_skipped,
        )
        if plan.source.takes_keys and plan.length is None:
            raise InvalidArgumentError("Loader: a map-style dataset needs __len__")
        self._shmres_engine = Engine(uuid.uuid4().int >> 65 if seed is None else checked_seed(seed))

    def __iter__(self) -> Iterator[Any]:
        """Start the next epoch, or the one that `set_epoch` or `load_state_dict` just chose."""
        return self._shmres_engine.begin(self._shmres_plan())

    def __len__(self) -> int:
        """The batches in a whole epoch, on this rank."""
        return self._shmres_plan().batch_count()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that `iter()` starts, and tell the sampler and the dataset.

        A state that was just loaded for that epoch is kept. Any other epoch starts whole.
        """
        self._shmres_engine.set_epoch(self._shmres_plan(), checked_epoch(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Which samples `next()` has returned. Every rank of a distributed loader must call it.

        It is plain data, unless the states of your own sampler or dataset are not.
        """
        return self._shmres_engine.state_dict(self._shmres_plan())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Have the next `iter()` give the rest of the saved epoch."""
        self._shmres_engine.load_state_dict(self._shmres_plan(), state)

    def stats(self) -> dict[str, Any]:
        """The progress and the workers, who waited in this epoch, and the slow and bad samples."""
        return self._shmres_engine.stats()

    def close(self) -> None:
        """Stop the workers and free their memory. Batches stay, and `state_dict()` still works."""
        self._shmres_engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _shmres_plan(self) -> Plan:
        """A copy, which asks the source its length anew. DataLoader makes one of its attributes."""
        return dataclasses.replace(self._settings)
