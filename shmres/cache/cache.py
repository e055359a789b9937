"""Cache."""

import functools
from collections.abc import Callable, ItemsView, Iterator, MutableMapping, ValuesView
from typing import Any, Literal, TypeVar, overload

from shmres._core.base.segment import Segment
from shmres._core.cache.computing import ComputingCore
from shmres._core.cache.state import LEAST_BYTES, MOST_BYTES
from shmres.cache.memoizing import Memoized, P, R
from shmres.errors import InvalidArgumentError
from shmres.store import arguments
from shmres.store.copying import Mutable
from shmres.store.resource import IfExists
from shmres.store.sending import OrElse
from shmres.store.spec import Settings
from shmres.values.any_value import AnyValue
from shmres.values.mappings import ABSENT, Items, Values

K = TypeVar("K")
V = TypeVar("V")
D = TypeVar("D")

_LONGEST_VERSION = 255


class Cache(Mutable, MutableMapping[K, V]):
    """A mapping that all processes share, within a budget of bytes. Hits take no lock.

    >>> cache = shmres.Cache(1 << 20)
    >>> cache.get_or_compute("a sentence", lambda: "a sentence".split())
    ['a', 'sentence']
    >>> "a sentence" in cache
    True

    Keys are `int`, `str`, `bytes` and tuples of them. A value is anything that pickles, and each
    read gives a copy. A writer that is killed leaves its key with the old value, the new or none.

    - `max_bytes`: the most shared memory that it takes, index and all. It takes that as it fills.
    - `evict`: `"lru"` makes room by dropping what has not been read lately. None keeps what it has,
      and stores no more.

    `Resource` explains the other keywords.
    """

    _core: ComputingCore

    def __init__(
        self,
        max_bytes: int,
        *,
        evict: Literal["lru"] | None = "lru",
        container: str = "",
        shared_name: str = "",
        persist: bool = False,
        if_exists: IfExists = "attach",
        timeout: float | None = None,
    ) -> None:
        identity = self._identify(container, shared_name)
        self._open(identity, self._declare(max_bytes, evict), persist, if_exists, timeout)

    @overload
    def get(self, key: K, *, timeout: float | None = None) -> V | None: ...
    @overload
    def get(self, key: K, default: V | D, *, timeout: float | None = None) -> V | D: ...
    def get(self, key: K, default: Any = None, *, timeout: float | None = None) -> Any:
        return self._core.get(key, default, timeout)

    def put(self, key: K, value: V, *, timeout: float | None = None) -> bool:
        """Store a value if it fits, and return whether it did. Any older value is gone."""
        return self._core.put(key, value, timeout)

    def get_or_compute(
        self, key: K, compute: Callable[[], V], *, timeout: float | None = None
    ) -> V:
        """The key's value, from `compute()` if it is absent.

        One caller computes, while the others who want that key wait, for `timeout` at most. If it
        raises or dies, the next one computes. If its result does not fit, they all do at once.
        A caller that is already computing some key never waits.

        If the key is put or deleted meanwhile, that stands, and the result is only returned.
        """
        return self._core.get_or_compute(key, compute, timeout)

    def memoize(self, function: Callable[P, R]) -> Memoized[P, R]:
        """The function, with its results kept here for all processes. It works as a decorator.

        >>> decode = shmres.Cache(1 << 20).memoize(str.split)
        >>> decode("a sentence"), decode("a sentence"), decode.cache.stats()["misses"]
        (['a', 'sentence'], ['a', 'sentence'], 1)

        Arguments are text, numbers, paths, None, and tuples, lists and dicts of them.
        """
        if not callable(function):
            raise InvalidArgumentError(
                f"memoize needs a function, not {function!r} [{self._label}]"
            )
        return Memoized(self, function)

    def setdefault(self, key: K, default: Any = None) -> Any:
        """The key's value, after storing `default` if it was absent. Racing callers all get one."""
        if (value := self._core.get(key, ABSENT)) is not ABSENT:
            return value
        return default if self._core.put_if_absent(key, default) else self._core.peek(key, default)

    def pop(self, key: K, default: Any = ABSENT, *, timeout: float | None = None) -> Any:
        """Remove the key, and give only one caller its value."""
        if (value := self._core.pop(key, default, timeout)) is ABSENT:
            raise KeyError(key)
        return value

    def popitem(self) -> tuple[K, V]:
        """Remove any one entry and return it, to only one caller. `KeyError` if there is none."""
        if (entry := self._core.pop_any()) is None:
            raise KeyError(f"{self._label} is empty")
        return entry

    def clear(self, *, timeout: float | None = None) -> None:
        """Remove every entry. The cache keeps its memory for new ones."""
        self._core.clear(timeout)

    def __getitem__(self, key: K) -> V:
        value: V = self._core.get(key, ABSENT)
        if value is ABSENT:
            raise KeyError(key)
        return value

    def __setitem__(self, key: K, value: V) -> None:
        self._core.put(key, value)

    def __delitem__(self, key: K) -> None:
        if not self._core.delete(key):
            raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return self._core.contains(key)

    def __len__(self) -> int:
        return self._core.length()

    def __iter__(self) -> Iterator[K]:
        """Over the keys as of one moment."""
        return iter(self._core.keys())

    def items(self) -> ItemsView[K, V]:
        """A pass leaves out the keys that go meanwhile, and counts as no use of the rest."""
        return Items(self, self._pairs)

    def values(self) -> ValuesView[V]:
        return Values(self, self._pairs)

    # By identity, as for any resource: a comparison of contents would be stale at once.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def max_bytes(self) -> int:
        max_bytes: int = self._spec.attributes["max_bytes"]
        return max_bytes

    def stats(self) -> dict[str, Any]:
        """`hits`, `misses` and `evictions` of all processes, `entries` and their `bytes_used`."""
        return super().stats() | {"max_bytes": self.max_bytes} | self._core.stats()

    def _or_an_empty_one(self) -> OrElse:
        """For the pickle of what works as well with an empty cache, and may outlive this one."""
        options = {"evict": self._spec.attributes["evict"], "container": self.container}
        return OrElse(self, functools.partial(Cache, self.max_bytes, **options))

    def _pairs(self) -> Iterator[tuple[K, V]]:
        for key in self:
            if (value := self._core.peek(key, ABSENT)) is not ABSENT:
                yield key, value

    def _declare(
        self, max_bytes: int, evict: Any, length: int | None = None, version: Any = None
    ) -> Settings:
        label = self._label
        if not (evict is None or (isinstance(evict, str) and evict == "lru")):
            raise InvalidArgumentError(f'evict must be "lru" or None, not {evict!r} [{label}]')
        if isinstance(version, str):
            arguments.integer(label, "the length of version", len(version), 0, _LONGEST_VERSION)
        elif version is not None:
            version = arguments.integer(label, "a version that is no str", version, -(2**63))
        return {
            "max_bytes": arguments.integer(label, "max_bytes", max_bytes, LEAST_BYTES, MOST_BYTES),
            "evict": evict,
            "length": None if length is None else arguments.integer(label, "length", length),
            "version": version,
        }

    def _bind(self, segment: Segment, *, create: bool) -> None:
        attributes = self._spec.attributes
        max_bytes, evicts = attributes["max_bytes"], attributes["evict"] is not None
        self._core = ComputingCore(
            segment, AnyValue(self._label, self.handle), max_bytes, evicts, create
        )
