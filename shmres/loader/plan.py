"""What a loader's arguments come to: who delivers how many samples, and by which route."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from shmres.errors import InvalidArgumentError
from shmres.loader.recipe import Recipe
from shmres.loader.shares import Ranks
from shmres.loader.sources import Dataset, RecordFiles, Source, Stream
from shmres.store import arguments


@dataclasses.dataclass(frozen=True)
class Plan:
    source: Source
    batch_size: int
    drop_last: bool
    shuffle: bool
    pool_size: int
    """0 if the order is fixed."""
    workers: int
    context: Any
    ranks: Ranks
    remainder: str
    batch_sampler: Iterable[Any] | None
    orders_ahead: int
    persistent_workers: bool
    timeout: float | None

    @property
    def length(self) -> int | None:
        """Asked anew each time, since a dataset may change between epochs."""
        return self.source.length

    @property
    def is_stream(self) -> bool:
        return isinstance(self.source, Stream)

    @property
    def evens_out_a_stream(self) -> bool:
        return self.is_stream and len(self.ranks) > 1 and self.remainder != "uneven"

    @property
    def marked_positions(self) -> range:
        """Those of this node, if its pool keeps marks."""
        if self.is_stream or not self.pool_size or self.length is None:
            return range(0)
        return self.ranks.share(self.length, self.remainder, self.ranks.local)

    def batch_count(self) -> int | None:
        if self.length is None:
            return None
        whole, rest = divmod(len(self.ranks.share(self.length, self.remainder)), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def spans(self, delivered: int) -> Iterator[range] | None:
        """The positions of each batch still to come; None if a stream goes on until it ends."""
        if self.length is None or (self.is_stream and not self.evens_out_a_stream):
            return None
        left, size = self.ranks.share(self.length, self.remainder)[delivered:], self.batch_size
        end = len(left) - len(left) % size if self.drop_last else len(left)
        return (left[start : start + size] for start in range(0, end, size))


def pool_size(recipe: Recipe, ranks: Ranks, shuffle: bool, shuffle_buffer: int | None) -> int:
    source, deterministic = recipe.source, recipe.deterministic
    if deterministic and (
        isinstance(source, Stream)
        or (isinstance(source, RecordFiles) and source.is_compressed and shuffle)
    ):
        raise InvalidArgumentError(
            "Loader: deterministic=True needs a source that can be indexed, which an iterable "
            "cannot, nor a compressed file that is shuffled"
        )
    if shuffle_buffer is not None and not shuffle:
        raise InvalidArgumentError("Loader: shuffle_buffer does nothing without shuffle=True")
    if not shuffle or deterministic or isinstance(source, Dataset):
        return 0
    if shuffle_buffer is None:
        raise InvalidArgumentError(
            "Loader: shuffling a reader or an iterable needs shuffle_buffer=, the number of "
            "samples to hold in shared memory, such as 10_000"
        )
    if recipe.collate:
        raise InvalidArgumentError(
            "Loader: collate_fn cannot run in a worker when batches are drawn from a shuffle "
            "pool; use transform= and pad_fields="
        )
    size = arguments.integer("Loader", "shuffle_buffer", shuffle_buffer, 1, 2**31 - 1)
    return max(size, 4 * len(ranks.local) * recipe.batch_size)


def chosen_remainder(source: Source, ranks: Ranks, shuffle: bool, remainder: str | None) -> str:
    has_length = source.length is not None
    remainder = remainder or ("repeat" if shuffle and has_length else "uneven")
    choices = ["repeat", "drop", "uneven"] if has_length else ["uneven"]
    if remainder not in choices:
        reason = "" if has_length else ", since the source has no length"
        raise InvalidArgumentError(
            f"Loader: remainder must be one of {choices}{reason}, not {remainder!r}"
        )
    return remainder if len(ranks) > 1 else "uneven"
