"""Loader: its arguments, its epochs and its state."""

import multiprocessing
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

from shmres._core.base.waiting import deadline_after
from shmres.errors import FailedPreconditionError, InvalidArgumentError
from shmres.loader import tree
from shmres.loader.channel import object_array
from shmres.loader.crew import Message
from shmres.loader.engine import Engine
from shmres.loader.epoch import Epoch
from shmres.loader.plan import Plan, chosen_remainder, pool_size
from shmres.loader.progress import Progress
from shmres.loader.recipe import Recipe
from shmres.loader.shares import Ranks
from shmres.loader.sources import Dataset, RecordFiles, Source, Stream, length_of
from shmres.loader.structure import Column, Structure
from shmres.reader import FixedLengthRecordReader
from shmres.store import arguments
from shmres.store.identity import resolve_container


class Loader:
    """Iterates over batches of numpy arrays that worker processes prepare.

    - `source`: a map-style dataset, a `FixedLengthRecordReader`, or a function
      `(worker, num_workers) -> iterable of samples`. With the first two, a killed worker is
      replaced and every sample still comes exactly once.
    - `num_workers`: None is the available CPUs; 0 works in this process.
    - `shuffle`: permutes a dataset. The other sources go through a pool of `shuffle_buffer`.
    - `deterministic`: fix the order, and each sample's random state, by seed, epoch and index.
    - `transform` maps a sample; `records_transform` maps a reader's `Records` to a batch.
    - `pad_fields`: the keys of arrays that vary in size, to be padded with `pad_value`.
      `return_lengths` makes each item `(batch, {field: lengths})`.
    """

    # What a subclass may set before it calls __init__.
    _ranks = Ranks()
    _remainder: str | None = None
    _batch_sampler: Iterable[Any] | None = None
    _collate: Callable[[list[Any]], Any] | None = None
    _on_worker_start: Callable[[int, int, int], None] | None = None
    _orders_ahead = 2
    _persistent_workers = True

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
        pad_fields: Sequence[Any] = (),
        pad_value: Any = 0,
        return_lengths: bool = False,
        timeout: float | None = None,
        multiprocessing_context: Any = None,
    ) -> None:
        self._source = source = _as_source(source)
        batch_size = arguments.integer("Loader", "batch_size", batch_size, 1, 2**24)
        if records_transform and not isinstance(source, RecordFiles):
            raise InvalidArgumentError("Loader: records_transform is for a reader; use transform=")
        fields = [pad_fields] if isinstance(pad_fields, str | int) else list(pad_fields)
        if isinstance(source, Dataset) and source.length is None and self._batch_sampler is None:
            raise InvalidArgumentError("Loader: a map-style dataset needs __len__")
        self._recipe = Recipe(
            source,
            batch_size,
            drop_last,
            deterministic,
            transform,
            records_transform,
            pad_fields=fields,
            pad_value=pad_value,
            collate=self._collate,
            on_start=self._on_worker_start,
        )
        deadline_after(timeout, "Loader")  # refuses a bad one
        ranks = self._ranks
        if num_workers is None:
            num_workers = max(1, len(os.sched_getaffinity(0)) // len(ranks.local))
        if multiprocessing_context is None or isinstance(multiprocessing_context, str):
            multiprocessing_context = multiprocessing.get_context(multiprocessing_context)
        self._plan = Plan(
            source=source,
            batch_size=batch_size,
            drop_last=drop_last,
            shuffle=bool(shuffle),
            pool_size=pool_size(self._recipe, ranks, shuffle, shuffle_buffer),
            workers=arguments.integer("Loader", "num_workers", num_workers, 0, 1024),
            context=multiprocessing_context,
            ranks=ranks,
            remainder=chosen_remainder(source, ranks, shuffle, self._remainder),
            batch_sampler=self._batch_sampler,
            orders_ahead=self._orders_ahead,
            persistent_workers=self._persistent_workers,
            timeout=timeout,
        )
        seed = uuid.uuid4().int >> 65 if seed is None else arguments.integer("Loader", "seed", seed)
        self._seed, self._place = self._agree(seed)
        self._return_lengths = return_lengths
        self._first_structure: Structure | None = None
        self._progress, self._is_begun = Progress(0), False
        self._chosen_epoch: int | None = None
        self._engine: Engine | None = None
        self._is_closed = False

    def __iter__(self) -> Iterator[Any]:
        """Start the next epoch, or the one that `set_epoch` or `load_state_dict` just chose."""
        if self._is_closed:
            raise FailedPreconditionError("Loader: it was closed; make a new one")
        if self._engine is None:
            from multiprocessing import util

            self._engine = Engine(self._recipe, self._plan, *self._place)
            # At exit this must come before multiprocessing waits for workers that ignore SIGTERM.
            self._close_engine = util.Finalize(self, self._engine.close, exitpriority=10)
        if self._is_begun:
            following = self._progress.epoch + 1
            self._progress = Progress(
                following if self._chosen_epoch is None else self._chosen_epoch
            )
        self._is_begun, self._chosen_epoch = True, None
        steps = len(self) if self._plan.evens_out_a_stream else None
        return Epoch(self._engine, self._seed, self._progress, steps, self._deliver)

    def __len__(self) -> int:
        """The batches in a whole epoch, on this rank."""
        if (count := self._plan.batch_count()) is None:
            raise TypeError("Loader: its source has no length")
        return count

    @property
    def epoch(self) -> int:
        """The epoch that is under way or, if none is, the one that `iter()` will start."""
        return self._progress.epoch + self._progress.finished

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that `iter()` starts. A state just loaded for that epoch is kept."""
        epoch = arguments.integer("Loader", "epoch", epoch, 0, 2**32 - 1)
        if self._is_begun and not self._progress.finished:
            self._chosen_epoch = epoch  # Its iterator may go on, and the state must follow it.
        elif self._is_begun or epoch != self._progress.epoch:
            self._progress, self._is_begun = Progress(epoch), False

    def state_dict(self) -> dict[str, Any]:
        """Plain data that says which samples `next()` has returned. Every rank must call it."""
        identity = self._identity()
        return self._progress.to_state(self._ranks, self._seed, identity)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Have the next `iter()` give the rest of the saved epoch, with any number of workers."""
        self._progress, self._seed = Progress.from_state(state, self._plan, self._identity())
        self._is_begun = False

    def stats(self) -> dict[str, Any]:
        engine = None if self._is_closed else self._engine
        crew, drawer = (engine.crew, engine.drawer) if engine else (None, None)
        return {
            "epoch": self._progress.epoch,
            "delivered": self._progress.delivered,
            "worker_pids": crew.pids if crew else [],
            "workers_replaced": crew.replaced if crew else 0,
            "pool_size": drawer.size() if drawer else 0,
        }

    def close(self) -> None:
        """Stop the workers and free the shared memory. `state_dict()` still works."""
        engine, self._is_closed = None if self._is_closed else self._engine, True
        if engine:
            try:
                spans = self._plan.spans(self._progress.delivered)
                if spans is not None and next(spans, None) is None and not self._progress.finished:
                    engine.finish()  # Our part is done, but other ranks may need our workers.
            finally:
                engine.run = 0
                self._close_engine()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Batches.

    def _deliver(self, message: Message) -> Any:
        facts, values = message
        if "tree" in facts:
            return tree.build(tree.node_from_plain(facts["tree"]), iter(values))
        structure = facts["structure"]
        if not isinstance(structure, Structure):
            structure = Structure.from_plain(structure)
        self._first_structure = first = self._first_structure or structure
        count = len(structure.leaves)
        batch = self._assemble(first, first.conform(structure, values[:count]))
        if not self._return_lengths:
            return batch
        fields = [leaf.pad_field for leaf in structure.leaves if leaf.is_padded]
        return batch, dict(zip(fields, map(self._result, values[count:]), strict=True))

    def _assemble(self, structure: Structure, columns: list[Column]) -> Any:
        return tree.build(structure.root, map(self._result, columns))

    def _result(self, column: Column) -> Any:
        return object_array(column) if isinstance(column, list) else column

    # Agreeing with the other ranks, and with a saved state.

    def _agree(self, seed: int) -> tuple[int, tuple[str, str]]:
        """The first rank's seed, and a name for this node's resources that no other job has."""
        plan = self._plan
        settings = {
            "length": plan.length,
            "batch_size": plan.batch_size,
            "num_workers": plan.workers,
            "shuffle": plan.shuffle,
            "remainder": plan.remainder,
        }
        place = resolve_container(""), f"loader {uuid.uuid4().hex}"
        everyone = self._ranks.gather((settings, seed, place))
        for theirs, _, _ in everyone:
            if theirs != everyone[0][0]:
                raise InvalidArgumentError(
                    f"Loader: every rank needs the same arguments, but got "
                    f"{everyone[0][0]} and {theirs}"
                )
        return everyone[0][1], everyone[self._ranks.local.start][2]

    def _identity(self) -> dict[str, Any]:
        """What a saved state must agree with."""
        plan = self._plan
        if isinstance(self._source, Stream) or plan.batch_sampler is not None:
            raise FailedPreconditionError(
                "Loader: an iterable or a sampler cannot be resumed, since its order is its own; "
                "use a map-style dataset or a reader, with shuffle="
            )
        return {
            "source": self._source.fingerprint(),
            "order": "pooled" if plan.pool_size else "permuted" if plan.shuffle else "fixed",
            "remainder": plan.remainder,
            "nodes of ranks": list(plan.ranks.nodes),
        }


def _as_source(source: Any) -> Source:
    if isinstance(source, Stream):
        return source
    if isinstance(source, FixedLengthRecordReader):
        return RecordFiles(source)
    if hasattr(source, "__getitem__"):
        return Dataset(source)
    if callable(source):
        return Stream(source, length_of(source))
    raise InvalidArgumentError(
        f"Loader: the source must be a map-style dataset, a FixedLengthRecordReader or a function "
        f"(worker, num_workers) -> iterable, not a {type(source).__name__}"
    )
