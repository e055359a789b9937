"""CachedDataset."""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, Generic, Self, TypeVar, cast

import numpy as np

from shmres.cache import Cache
from shmres.cache.access import cache_of_dataset, get_or_compute_many
from shmres.errors import InvalidArgumentError
from shmres.store.handle import ResourceHandle
from shmres.store.resource import IfExists
from shmres.values import pickling

T = TypeVar("T")


class CachedDataset(Generic[T]):
    """A map-style dataset whose samples are each made once, for all the processes that share it.

    >>> dataset = shmres.CachedDataset(["cat", "dog"], 1 << 20, transform=str.upper)
    >>> dataset[0], dataset[0]
    ('CAT', 'CAT')
    >>> dataset.stats()["misses"]
    1

    Samples are kept until `max_bytes` is used up, and the rest are made at each read. It never
    evicts, since under shuffling that gives the most hits.

    - `transform`: runs on a copy of each sample, after the cache. Put random augmentation here.
    - `version`: an `int` or `str` to change when the samples do. A name that is in use with another
      version, or another length, is refused.

    `Resource` explains the other keywords, which are for `cache`. Other attributes are `dataset`'s.
    """

    cache: Cache[Any, Any]
    """The samples by index. It is what a checkpoint saves, and what the command line shows."""

    def __init__(
        self,
        dataset: Any,
        max_bytes: int,
        *,
        transform: Callable[[Any], T] | None = None,
        version: int | str | None = None,
        container: str = "",
        shared_name: str = "",
        persist: bool = False,
        if_exists: IfExists = "attach",
        timeout: float | None = None,
    ) -> None:
        if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
            raise InvalidArgumentError(
                f"the dataset must have __getitem__ and __len__, which this "
                f"{type(dataset).__name__} lacks; for other work use a Cache [CachedDataset]"
            )
        if not (transform is None or callable(transform)):
            raise InvalidArgumentError(
                f"transform must be a function or None, not {transform!r} [CachedDataset]"
            )
        self.dataset: Any = dataset
        self.transform, self._length = transform, len(dataset)
        self.cache = cache_of_dataset(
            max_bytes, self._length, version, container, shared_name, persist, if_exists, timeout
        )

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> T:
        key, is_made = self._key(index), False

        def make() -> Any:
            nonlocal is_made
            is_made = True
            return self.dataset[key]

        sample = self.cache.get_or_compute(key, make)
        return self._transformed(sample, is_made)

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(self._length))

    def __getattr__(self, name: str) -> Any:
        if name == "__getitems__" and getattr(self.dataset, name, None):
            return self._get_many  # Loaders look for it, so it is there only if it helps.
        if name.startswith("__") or "dataset" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # It would read back as set, and yet have no effect. A subclass may use any name.
        if (
            type(self) is CachedDataset
            and name not in ("dataset", "transform", "cache")
            and not name.startswith("_")
            and hasattr(self.dataset, name)
        ):
            raise AttributeError(
                f"{name!r} is the dataset's, and the cached samples would not follow a change; set "
                f"it on .dataset, and wrap that in a new CachedDataset"
            )
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Its dataset can be changed apart from this one's, so it has an empty, private cache."""
        other = memo[id(self)] = copy.copy(self)
        memo[id(self.cache)] = Cache(self.cache.max_bytes, evict=None, container=self.container)
        vars(other).update(copy.deepcopy(vars(self), memo))
        return other

    def __repr__(self) -> str:
        return f"<CachedDataset of {self._length:,} samples, in {self.cache!r}>"

    # As for a resource. These are the cache's, even if the dataset has its own.

    @property
    def handle(self) -> ResourceHandle:
        return self.cache.handle

    @property
    def container(self) -> str:
        return self.cache.container

    @property
    def shared_name(self) -> str:
        return self.cache.shared_name

    @property
    def created(self) -> bool:
        return self.cache.created

    def stats(self) -> dict[str, Any]:
        return self.cache.stats()

    def detach(self) -> None:
        self.cache.detach()

    def destroy(self, *, timeout: float | None = None) -> None:
        self.cache.destroy(timeout=timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def _key(self, index: Any) -> Any:
        """One for each sample. The dataset is given it too, so no spelling changes what is kept."""
        if isinstance(index, (list, slice)) or getattr(index, "ndim", 0) > 0:
            raise TypeError(
                f"it gives one sample at a time, so an index cannot be a {type(index).__name__}; "
                f"read each index in turn, or give a loader batch_sampler= [CachedDataset]"
            )
        try:
            number = operator.index(index)
        except TypeError:
            return index  # A dataset may also take other keys.
        if -self._length <= number < 0 and not isinstance(self.dataset, Mapping):
            return number + self._length
        return number

    def _transformed(self, sample: Any, is_made: bool) -> T:
        """One that was just made may be the dataset's own, which a transform must not change."""
        if self.transform is not None:
            sample = self.transform(_copy_of(sample) if is_made else sample)
        return cast("T", sample)

    def _get_many(self, indices: Iterable[Any]) -> list[T]:
        keys = list(map(self._key, indices))
        made: set[int] = set()

        def make(places: list[int]) -> list[Any]:
            samples = self.dataset.__getitems__([keys[place] for place in places])
            if not (isinstance(samples, list) and len(samples) == len(places)):
                raise InvalidArgumentError(
                    f"{type(self.dataset).__name__}.__getitems__ must return a list with a sample "
                    f"for each index, so that each can be cached; set __getitems__ = None to have "
                    f"them made one by one [CachedDataset]"
                )
            made.update(places)
            return samples

        samples = get_or_compute_many(self.cache, keys, make)
        return [self._transformed(sample, place in made) for place, sample in enumerate(samples)]


def _copy_of(sample: Any) -> Any:
    """As the cache would give it. `deepcopy` would copy all of the tensor that a row views."""
    data, buffers = pickling.dumps(sample)
    return pickling.loads(data, [np.array(buffer) for buffer in buffers])
