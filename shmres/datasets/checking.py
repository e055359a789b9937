"""Making a dataset's first samples twice, to see that caching them changes nothing."""

import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from shmres.datasets.likeness import are_alike
from shmres.errors import FailedPreconditionError
from shmres.store.sending import OrElse, Post
from shmres.sync import Counter
from shmres.values import generators, pickling
from shmres.values.any_value import AnyValue

_CHECKED = 8  # misses, and as many hits
_A_MISS, _A_HIT = 1, 1 << 32  # in the count of those that have passed


class Checks:
    """Those of one CachedDataset, in all its workers. Another of its name has its own."""

    def __init__(self, passed: Counter) -> None:
        self._passed = passed
        self.wants_misses = self.wants_hits = True
        self._has_stored = False

    @classmethod
    def new(cls, container: str) -> Self:
        return cls(Counter(container=container))

    def __reduce__(self) -> tuple[Any, ...]:
        make = functools.partial(Counter, container=self._passed.container)
        return type(self), (OrElse(self._passed, make),)

    def end(self) -> None:
        self.wants_misses = self.wants_hits = False
        self._passed.detach()

    def is_first_miss(self) -> bool:
        """In this process."""
        return not self._has_stored

    def of_a_miss(self, key: Any, sample: Any, make: Callable[[], Any]) -> Any:
        """Returns what to store: a copy, since the dataset may fill the same memory again."""
        self.wants_misses = self.wants_misses and self._passed.value % _A_HIT < _CHECKED
        if self.wants_misses:
            if not are_alike(sample := copy_of(sample, key), _made_again(key, make)):
                raise _random(key)
            self._passed.add(_A_MISS)
            self._has_stored = True
        return sample

    def of_a_hit(self, key: Any, sample: Any, make: Callable[[], Any], name: str) -> None:
        self.wants_hits = self.wants_hits and self._passed.value // _A_HIT < _CHECKED
        if not self.wants_hits:
            return
        if are_alike(sample, _made_again(key, make)):
            self._passed.add(_A_HIT)
            return
        with generators.kept():
            first, *others = (copy_of(make(), key) for _ in range(_CHECKED))
        if name.startswith("_") or not all(are_alike(first, other) for other in others):
            raise _random(key)
        raise FailedPreconditionError(
            f"the name {name!r} holds another dataset's samples: its sample {key!r} is not this "
            f"one's; give each dataset a shared_name of its own or, if this one has changed, pass "
            f'if_exists="replace" [CachedDataset]'
        )


def copy_of(sample: Any, key: Any) -> Any:
    """As the cache would give it. `deepcopy` would copy all of the tensor that a row views."""
    data, buffers = AnyValue(f"CachedDataset, sample {key!r:.200}").pickled(sample, Post(None))
    return pickling.loads(data, [np.array(buffer) for buffer in buffers])


def _made_again(key: Any, make: Callable[[], Any]) -> Any:
    """Which worker checks is a matter of timing, so no later random number may show it."""
    with generators.kept():
        return copy_of(make(), key)


def _random(key: Any) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"the dataset is random, or has changed: sample {key!r} came out differently when it was "
        f"made again, and the cache would give the first for ever; move the random steps into "
        f"transform=, or cache only the decoding with Cache.memoize, or pass check=False if one "
        f"version of each will do [CachedDataset]"
    )
