"""CachedDataset."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Generic, Self, TypeVar

from shmres.cache import Cache
from shmres.cache.access import cache_of_dataset, get_or_compute_many
from shmres.errors import InvalidArgumentError
from shmres.store.handle import ResourceHandle
from shmres.store.resource import IfExists

T = TypeVar("T")


class CachedDataset(Generic[T]):
    """A map-style dataset whose samples are each made once, for all the processes that share it.

    Samples are kept until `max_bytes` is used up, and the rest are made at each read. It never
    evicts, since under shuffling that gives the most hits.

    - `transform`: runs on each sample after the cache. Put random augmentation here.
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
        sample: T = self.cache.get_or_compute(self._key(index), lambda: self.dataset[index])
        return sample if self.transform is None else self.transform(sample)

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(self._length))

    def __getattr__(self, name: str) -> Any:
        if name == "__getitems__" and getattr(self.dataset, name, None):
            return self._get_many  # Loaders look for it, so it is there only if it helps.
        if name.startswith("__") or "dataset" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.dataset, name)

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
        """One for each sample, however its index is spelt. A dataset may also take other keys."""
        try:
            number = operator.index(index)
        except TypeError:
            return index
        return number + self._length if -self._length <= number < 0 else number

    def _get_many(self, indices: Iterable[Any]) -> list[T]:
        wanted = list(indices)

        def make(places: list[int]) -> list[Any]:
            samples = self.dataset.__getitems__([wanted[place] for place in places])
            if not (isinstance(samples, list) and len(samples) == len(places)):
                raise InvalidArgumentError(
                    f"{type(self.dataset).__name__}.__getitems__ must return a list with a sample "
                    f"for each index, so that each can be cached; set __getitems__ = None to have "
                    f"them made one by one [CachedDataset]"
                )
            return samples

        samples = get_or_compute_many(self.cache, list(map(self._key, wanted)), make)
        return samples if self.transform is None else list(map(self.transform, samples))
