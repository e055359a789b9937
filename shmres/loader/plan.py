"""What a loader's arguments come to: who delivers which samples, and by what route."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from shmres._core.base.waiting import deadline_after
from shmres.errors import InvalidArgumentError
from shmres.loader.framework import Framework
from shmres.loader.ranks import Ranks
from shmres.loader.runs import Runs
from shmres.loader.sources import Source
from shmres.store import arguments
from shmres.workers.cpus import available_cpus
from shmres.workers.launching import starts_processes

MOST_PREFETCHED = 4096
"""Batches for each worker. An endless source would be asked for any number of them at once."""

Pinning = Callable[[bool], Callable[[Any], Any]]
"""It gives what pins a batch, when told whether the calling thread is just for that."""


class Dealing(NamedTuple):
    """A sampler that deals one order out to the ranks in turn, which any of them can work out."""

    order: str
    """In words. It is the same on any number of ranks."""
    length: int
    sampler_of: Callable[[Runs], Iterable[Any]]
    """One that deals out only those positions."""


@dataclasses.dataclass(frozen=True)
class Sampling:
    """An order that a framework sets, and how it draws the seeds that go with it."""

    sampler: Iterable[Any] | None
    """None if the source takes no keys."""
    group: int | None
    """How many of the sampler's keys make a batch. None if it gives whole batches."""
    drops_short_group: bool
    parts: Sequence[Any]
    """The sampler and whatever it wraps, which may have an epoch."""
    generators: dict[str, Any]
    """Those that the parts hold, and the one that seeds are drawn from."""
    draw_seed: Callable[[], int]
    share_seed: Callable[[], int | None]
    repeats: bool
    """Whether it is known to give the same again, from the same generators and epoch."""
    is_given: bool = False
    """Whether the user gave the sampler, so that no other order can stand in for it."""
    is_saved: bool = False
    """Whether anyone can ask for a state."""
    seeds_only: str = ""
    """The name of the generator for seeds, if the sampler does not draw from it."""
    shuffle_seed: int | None = None
    """What the generator that it shuffles with was seeded with, if that tells ranks apart."""
    dealing: Dealing | None = None
    is_unseen: bool = False
    """Whether, after its first draw, nobody can tell when it is asked for more."""
    in_arrays: Callable[[Callable[[], int]], Iterator[Any]] | None = None
    """Its very draws, in arrays whose sizes a function gives. The last is shorter, or empty."""
    group_now: Callable[[], int] | None = None
    """If the program may change `group` in the middle of an epoch."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """One is made for each use, since a dataset and a DataLoader may change between epochs."""

    # How a batch is made.
    source: Source
    batch_size: int
    drop_last: bool = False
    is_batched: bool = True
    """If not, `collate` is given each sample by itself."""
    collate: Callable[[Any], Any] | None = None
    """None makes a column of each field."""
    transform: Callable[[Any], Any] | None = None
    records_transform: Callable[[Any], Any] | None = None
    pad_fields: Any = ()
    pad_value: Any = 0
    return_lengths: bool = False
    framework: Framework = dataclasses.field(default_factory=Framework)

    # Which samples, and with which random numbers.
    sampling: Sampling | None = None
    """None if the framework has no order for this source."""
    has_own_order: bool = True
    """Whether epochs are begun in an order that follows from the seed, and not the framework's."""
    has_own_seeds: bool = True
    """Whether the workers' seeds follow from it too."""
    shuffle: bool = False
    shuffle_buffer: int | None = None
    deterministic: bool = False
    ranks: Ranks = dataclasses.field(default_factory=Ranks)
    """Those that share the epoch."""
    job_rank: tuple[int, int] = (0, 1)
    """This process's rank and how many there are, even if the loader is private to it."""
    left: Runs | None = None
    """What they divide of the epoch, if others began it."""
    asked_remainder: str | None = None

    # The workers.
    workers: int
    context: Any = None
    prefetch: int = 2
    may_run_ahead: bool = False
    """Whether idle workers may get more batches than `prefetch`, as the user did not choose it."""
    persistent: bool = True
    in_order: bool = True
    timeout: float | None = None
    pinning: Callable[[], Pinning | None] | None = None
    """Asked once the workers run."""

    # Recovery.
    replay: bool | None = None
    snapshot_every_n_steps: int | None = 1
    snapshot_share: float = 1.0
    """The most of a worker's time that its source's `state_dict()` may take."""
    sample_timeout: float | None = None
    max_skipped: int = 0

    def __post_init__(self) -> None:
        if self.records_transform and not self.source.has_records:
            raise InvalidArgumentError("Loader: records_transform is for a reader; use transform=")
        if self.collate and self.padded:
            raise InvalidArgumentError(
                "Loader: pad_fields does nothing beside collate_fn or batch_size=None"
            )
        check_limits("Loader", self.sample_timeout, self.max_skipped)
        if self.max_skipped and not self.source.takes_keys:
            raise InvalidArgumentError(
                "Loader: max_skipped is for a map-style dataset or a reader, since an iterable "
                "cannot go on after it raises; catch the error inside the iterable"
            )
        _ = self.snapshot_every, self.shuffle_size, self.remainder

    def narrowed_to(self, left: bytes | None) -> "Plan":
        """For an epoch of which only those runs are left."""
        if left is None or self.left is not None:
            return self
        if not (self.sampling and (dealing := self.sampling.dealing)):
            return dataclasses.replace(self, left=Runs.unpacked(left, self.length or 0))
        runs = Runs.unpacked(left, dealing.length)
        sampling = dataclasses.replace(self.sampling, sampler=dealing.sampler_of(runs))
        return dataclasses.replace(self, left=runs, sampling=sampling)

    def for_workers(self) -> "Plan":
        """Without what only the trainer needs, which may not pickle."""
        ranks = Ranks(self.ranks.rank, self.ranks.nodes)
        return dataclasses.replace(self, sampling=None, ranks=ranks, context=None, pinning=None)

    @property
    def padded(self) -> list[Any]:
        is_one = isinstance(self.pad_fields, str | int)
        return [self.pad_fields] if is_one else list(self.pad_fields)

    @property
    def snapshot_every(self) -> int:
        """Steps of the trainer between the states of a sampler or a source; 0 is never."""
        steps = self.snapshot_every_n_steps or 0
        return arguments.integer("Loader", "snapshot_every_n_steps", steps)

    def getitems(self) -> Callable[[Any], Any] | None:
        """The source's `__getitems__`, if it has one that is to be used."""
        may_use_one = self.is_batched and not self.deterministic
        return self.framework.getitems_of(self.source.given) if may_use_one else None

    @functools.cached_property
    def shortcut(self) -> Callable[[Any], Any] | None:
        """What makes a collated batch straight from its keys, if anything does."""
        is_untouched = self.is_batched and not self.transform
        return (
            self.framework.shortcut_for(self.source.given, self.collate) if is_untouched else None
        )

    # The workers.

    @property
    def slots(self) -> int:
        """With no workers, the trainer or a thread of its own fills the one slot."""
        return max(self.workers, 1)

    @property
    def keeps_workers(self) -> bool:
        """Whether what made an epoch's batches goes on to make the next one's."""
        return self.persistent or not self.workers

    @property
    def reseeds(self) -> bool:
        """Whether workers that are kept are seeded afresh for each epoch."""
        return self.has_own_seeds and not self.framework.keeps_seeds

    def worker_number(self, slot: int) -> tuple[int, int]:
        """Its number in the whole job, and how many there are."""
        return self.ranks.rank * self.slots + slot, len(self.ranks) * self.slots

    # The epoch.

    @functools.cached_property
    def length(self) -> int | None:
        return self.source.length

    @property
    def divided(self) -> int:
        """How many samples the ranks have between them, before they are evened out."""
        return (self.length or 0) if self.left is None else len(self.left)

    @functools.cached_property
    def share(self) -> range:
        """This rank's part of an epoch."""
        return self.share_of(self.ranks.rank)

    def share_of(self, rank: int, count: int = 1) -> range:
        return self.ranks.share(self.divided, self.remainder, range(rank, rank + count))

    @property
    def node_share(self) -> range:
        """This node's, if there is a mark for each of its samples."""
        if not (self.shuffle_size and self.source.takes_keys):
            return range(0)
        return self.share_of(self.ranks.local.start, len(self.ranks.local))

    @property
    def knows_its_share(self) -> bool:
        """If not, the epoch goes on until the source ends."""
        return self.source.takes_keys or (self.remainder != "uneven" and self.length is not None)

    def batch_count(self) -> int:
        if self.length is None:
            raise TypeError("Loader: its source has no length")
        whole, rest = divmod(len(self.share), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def next_size(self, delivered: int) -> int:
        """Of the batch after that many samples, in an order of our own. 0 is the end."""
        left = len(self.share) - delivered if self.knows_its_share else self.batch_size
        return self.batch_size if left >= self.batch_size else 0 if self.drop_last else max(left, 0)

    @functools.cached_property
    def gathers(self) -> bool:
        """Whether indices are shuffled in place of samples, since nothing needs to see those.

        It must not depend on the number of workers, which a DataLoader's user may change.
        """
        is_untouched = not (self.transform or self.records_transform)
        return self.source.can_be_gathered and is_untouched and self.shuffle_size > 0

    @property
    def pool_size(self) -> int:
        """0 if there is no pool."""
        return 0 if self.gathers else self.shuffle_size

    @functools.cached_property
    def shuffle_size(self) -> int:
        """What `shuffle_buffer` comes to. 0 if the source is not shuffled that way."""
        if self.deterministic and not self.source.can_be_indexed(in_any_order=self.shuffle):
            raise InvalidArgumentError(
                "Loader: deterministic=True needs a source that can be indexed, which an iterable "
                "cannot, nor a compressed file that is shuffled"
            )
        if self.shuffle_buffer is not None and not self.shuffle:
            raise InvalidArgumentError("Loader: shuffle_buffer does nothing without shuffle=True")
        if not self.shuffle or self.deterministic or self.source.is_quick_in_any_order:
            return 0
        if self.shuffle_buffer is None:
            raise InvalidArgumentError(
                "Loader: shuffling a reader or an iterable needs shuffle_buffer=, the number of "
                "samples to mix at a time, such as 10_000"
            )
        if self.collate:
            raise InvalidArgumentError(
                "Loader: collate_fn cannot be used with shuffle_buffer, as batches may be drawn "
                "from a shuffle pool; use transform= and pad_fields="
            )
        size = arguments.integer("Loader", "shuffle_buffer", self.shuffle_buffer, 1, 2**31 - 1)
        return max(size, 4 * len(self.ranks.local) * self.batch_size)

    @functools.cached_property
    def remainder(self) -> str:
        if len(self.ranks) == 1 and self.asked_remainder is None:
            return "uneven"  # without asking a stream for its length, which torch would not do
        has_length = self.length is not None
        remainder = self.asked_remainder or ("repeat" if self.shuffle and has_length else "uneven")
        if remainder not in (choices := ["repeat", "drop", "uneven"]):
            raise InvalidArgumentError(
                f"Loader: remainder must be one of {choices}, not {remainder!r}"
            )
        return remainder if len(self.ranks) > 1 else "uneven"


def worker_count(num_workers: int | None, local_ranks: int) -> int:
    if num_workers is None:
        return max(1, available_cpus() // local_ranks)
    return arguments.integer("Loader", "num_workers", num_workers, 0, 1024)


def checked_context(context: Any) -> Any:
    if not starts_processes(context):
        raise InvalidArgumentError(
            "Loader: this multiprocessing_context starts threads, and shmres's workers are "
            "processes; use torch's DataLoader for it, which install() will leave alone"
        )
    return context


def checked_timeout(timeout: float | None) -> float | None:
    deadline_after(timeout, "Loader")
    return timeout


def check_limits(label: str, sample_timeout: Any, max_skipped: Any) -> None:
    arguments.time_limit(label, "sample_timeout", sample_timeout)
    arguments.integer(label, "max_skipped", max_skipped)


def checked_seed(seed: int) -> int:
    return arguments.integer("Loader", "seed", seed)


def checked_epoch(epoch: int) -> int:
    return arguments.integer("Loader", "epoch", epoch, 0, 2**32 - 1)
