"""CachedDataset."""

import copy
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, Generic, Self, TypeVar, cast

from shmres.cache import Cache
from shmres.cache.access import cache_of_dataset, get_or_compute_many, or_an_empty_one
from shmres.datasets.checking import Checks, copy_of
from shmres.errors import InvalidArgumentError
from shmres.store import arguments
from shmres.store.handle import ResourceHandle
from shmres.store.resource import IfExists
from shmres.values.transforming import transformed
from shmres.values.value_type import refuse_a_table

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
    - `check`: make the first 8 misses and the first 8 hits again, and raise if they differ.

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
        check: bool = True,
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
        refuse_a_table("CachedDataset", dataset)
        if not (transform is None or callable(transform)):
            raise InvalidArgumentError(
                f"transform must be a function or None, not {transform!r} [CachedDataset]"
            )
        check = arguments.boolean("CachedDataset", "check", check)
        self.dataset: Any = dataset
        self.transform, self._length = transform, len(dataset)
        self.cache = cache_of_dataset(
            max_bytes, self._length, version, container, shared_name, persist, if_exists, timeout
        )
        self._checks = Checks.new(self.container) if check else None

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> T:
        key, is_made = self._key(index), False

        def make() -> Any:
            nonlocal is_made
            is_made = True
            return self._checked(key, self.dataset[key], self.dataset.__getitem__)

        sample = self.cache.get_or_compute(key, make)
        return self._finished(key, sample, is_made, self.dataset.__getitem__)

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(self._length))

    def __getattr__(self, name: str) -> Any:
        if name == "__getitems__" and getattr(self.dataset, name, None):
            return self._get_many  # Loaders look for it, so it is there only if it helps.
        if name.startswith("__") or "dataset" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "dataset" and vars(self).get(name, value) is not value:
            raise AttributeError(
                "the cached samples would still be the old dataset's; wrap the new one in a new "
                "CachedDataset"
            )
        # It would read back as set, and yet have no effect.
        is_own = name in ("dataset", "transform", "cache") or name.startswith("_")
        if not is_own and hasattr(vars(self).get("dataset"), name):
            raise AttributeError(
                f"{name!r} is the dataset's, and the cached samples would not follow a change; set "
                f"it on .dataset, and wrap that in a new CachedDataset"
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cache": or_an_empty_one(self.cache)}

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Its dataset can be changed apart from this one's, so it has an empty, private cache."""
        other = memo[id(self)] = copy.copy(self)
        memo[id(self.cache)] = Cache(self.cache.max_bytes, evict=None, container=self.container)
        if self._checks:
            memo[id(self._checks)] = Checks.new(self.container)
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
        self._end_checks()

    def destroy(self, *, timeout: float | None = None) -> None:
        self.cache.destroy(timeout=timeout)
        self._end_checks()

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

    def _checked(self, key: Any, sample: Any, get: Callable[[Any], Any]) -> Any:
        """One that has just been made, and is not stored yet."""
        if (checks := self._checks) and checks.wants_misses:
            if checks.is_first_miss() and not self.shared_name.startswith("_"):
                # Before it adds to them, since another dataset of that name may be past its checks.
                for stored_key, stored in itertools.islice(self.cache.items(), 2):
                    make = functools.partial(get, stored_key)
                    checks.of_a_hit(stored_key, stored, make, self.shared_name)
            return checks.of_a_miss(key, sample, functools.partial(get, key))
        return sample

    def _finished(self, key: Any, sample: Any, is_made: bool, get: Callable[[Any], Any]) -> T:
        if (checks := self._checks) and checks.wants_hits and not is_made:
            checks.of_a_hit(key, sample, functools.partial(get, key), self.shared_name)
        if self.transform is None:
            return cast("T", sample)
        # One that was just made may be the dataset's own, which a transform must not change.
        return transformed(self.transform, copy_of(sample, key) if is_made else sample)

    def _end_checks(self) -> None:
        if self._checks:
            self._checks.end()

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
            pairs = zip(places, samples, strict=True)
            return [self._checked(keys[place], sample, self._get_alone) for place, sample in pairs]

        samples = get_or_compute_many(self.cache, keys, make)
        return [
            self._finished(key, sample, place in made, self._get_alone)
            for place, (key, sample) in enumerate(zip(keys, samples, strict=True))
        ]

    def _get_alone(self, key: Any) -> Any:
        return self.dataset.__getitems__([key])[0]
