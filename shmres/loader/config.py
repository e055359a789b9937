"""What a loader's arguments come to: who delivers how many samples, and by which route."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from shmres.errors import InvalidArgumentError
from shmres.loader.ranks import Ranks
from shmres.loader.recipe import Recipe
from shmres.loader.sources import Dataset, RecordFiles, Source, Stream
from shmres.store import arguments


@dataclasses.dataclass(frozen=True)
class Sampling:
    """An order that a framework sets, and how it draws the seeds that go with it."""

    sampler: Iterable[Any] | None
    """None for a stream."""
    group: int | None
    """How many of the sampler's keys make a batch. None if it gives whole batches."""
    drops_short_group: bool
    parts: Sequence[Any]
    """The sampler and whatever it wraps, which may hold generators and an epoch."""
    generators: Sequence[Any]
    draw_seed: Callable[[], int]
    share_seed: Callable[[], int | None]


@dataclasses.dataclass(frozen=True)
class Config:
    recipe: Recipe
    workers: int
    context: Any = None
    """Of multiprocessing. None is the default one, whatever that is when the workers start."""
    sampling: Sampling | None = None
    """None if the order is a function of the seed and the epoch."""
    shuffle: bool = False
    shuffle_buffer: int | None = None
    ranks: Ranks = dataclasses.field(default_factory=Ranks)
    asked_remainder: str | None = None
    own_rank: int = 0
    """In the job, even if the loader is private to this rank."""
    prefetch: int = 2
    persistent: bool = True
    in_order: bool = True
    timeout: float | None = None
    snapshot_every: int = 1
    """Steps between the sampler's states; 0 is never."""
    pinning: Callable[[bool], Callable[[Any], Any]] | None = None
    """Gives the function that pins a batch, once told whether its thread is there just for that."""

    def check(self) -> None:
        _ = self.shuffle_size, self.remainder

    @property
    def source(self) -> Source:
        return self.recipe.source

    @property
    def is_stream(self) -> bool:
        return isinstance(self.source, Stream)

    @functools.cached_property
    def length(self) -> int | None:
        """A config is made for each use, since a dataset may change between epochs."""
        return self.source.length

    @property
    def pins_ahead(self) -> bool:
        """Whether whole batches arrive from workers, for a thread to pin."""
        return bool(self.pinning and self.workers and not self.pool_size)

    @property
    def evens_out_a_stream(self) -> bool:
        return self.is_stream and self.remainder != "uneven"

    @property
    def marked_positions(self) -> range:
        """Those of this node, if a state has marks for them."""
        if self.is_stream or not self.shuffle_size or self.length is None:
            return range(0)
        return self.ranks.share(self.length, self.remainder, self.ranks.local)

    @property
    def share(self) -> range:
        """This rank's positions in an epoch."""
        return self.ranks.share(self.length or 0, self.remainder)

    def batch_count(self) -> int:
        if self.length is None:
            raise TypeError("Loader: its source has no length")
        whole, rest = divmod(len(self.share), self.recipe.batch_size)
        return whole + (rest > 0 and not self.recipe.drop_last)

    def spans(self, delivered: int) -> Iterator[range] | None:
        """The positions of each batch still to come; None if a stream goes on until it ends."""
        if self.is_stream and not self.evens_out_a_stream:
            return None
        left, size = self.share[delivered:], self.recipe.batch_size
        end = len(left) - len(left) % size if self.recipe.drop_last else len(left)
        return (left[start : start + size] for start in range(0, end, size))

    @functools.cached_property
    def gathers(self) -> bool:
        """Whether positions are shuffled in place of samples, since nothing needs to see those.

        It must not depend on the number of workers, which a DataLoader's user may change.
        """
        recipe, source = self.recipe, self.source
        is_raw = isinstance(source, RecordFiles) and source.suits_gathering
        is_untouched = not (recipe.transform or recipe.records_transform)
        return is_raw and is_untouched and self.shuffle_size > 0

    @property
    def pool_size(self) -> int:
        """0 if there is no pool."""
        return 0 if self.gathers else self.shuffle_size

    @functools.cached_property
    def shuffle_size(self) -> int:
        """What `shuffle_buffer` comes to. 0 if the source is not shuffled that way."""
        source, deterministic, shuffle = self.source, self.recipe.deterministic, self.shuffle
        if deterministic and (
            self.is_stream or (isinstance(source, RecordFiles) and source.is_compressed and shuffle)
        ):
            raise InvalidArgumentError(
                "Loader: deterministic=True needs a source that can be indexed, which an iterable "
                "cannot, nor a compressed file that is shuffled"
            )
        if self.shuffle_buffer is not None and not shuffle:
            raise InvalidArgumentError("Loader: shuffle_buffer does nothing without shuffle=True")
        if not shuffle or deterministic or isinstance(source, Dataset):
            return 0
        if self.shuffle_buffer is None:
            raise InvalidArgumentError(
                "Loader: shuffling a reader or an iterable needs shuffle_buffer=, the number of "
                "samples to mix at a time, such as 10_000"
            )
        if self.recipe.collate:
            raise InvalidArgumentError(
                "Loader: collate_fn cannot be used with shuffle_buffer, as batches may be drawn "
                "from a shuffle pool; use transform= and pad_fields="
            )
        size = arguments.integer("Loader", "shuffle_buffer", self.shuffle_buffer, 1, 2**31 - 1)
        return max(size, 4 * len(self.ranks.local) * self.recipe.batch_size)

    @functools.cached_property
    def remainder(self) -> str:
        if len(self.ranks) == 1 and self.asked_remainder is None:
            return "uneven"  # without asking a stream for its length, which torch would not do
        has_length = self.length is not None
        remainder = self.asked_remainder or ("repeat" if self.shuffle and has_length else "uneven")
        choices = ["repeat", "drop", "uneven"] if has_length else ["uneven"]
        if remainder not in choices:
            reason = "" if has_length else ", since the source has no length"
            raise InvalidArgumentError(
                f"Loader: remainder must be one of {choices}{reason}, not {remainder!r}"
            )
        return remainder if len(self.ranks) > 1 else "uneven"
