"""The replay buffer's public calls."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmres._core.base.segment import Segment
from shmres._core.replay.calls import ReplayCore
from shmres.errors import FailedPreconditionError, InvalidArgumentError
from shmres.replay import columns
from shmres.replay.columns import FLAG, KEY, NO_STEP, PRIORITY
from shmres.replay.declaration import declare, real
from shmres.replay.sample_plan import SamplePlan, Window
from shmres.store import arguments
from shmres.store.copying import Mutable
from shmres.store.resource import IfExists
from shmres.store.spec import Settings
from shmres.values.convert import Array
from shmres.values.schema import Schema

_ENOUGH_TO_JUDGE = 10_000  # steps; fewer may all be the first of their episodes


class ReplaySample(NamedTuple):
    """What `ReplayBuffer.sample` returns. Every array has one row for each step that was drawn.

    >>> buffer = shmres.ReplayBuffer(1000, "float32")
    >>> keys = buffer.add_many([0.5, 1.5], priorities=[0, 1])
    >>> sample = buffer.sample(2)
    >>> sample.data.tolist(), sample.keys.tolist()
    ([1.5, 1.5], [1, 1])
    """

    data: Any
    """In the structure of a step. A field with a window has a second axis for it."""
    keys: NDArray[np.int64]
    weights: NDArray[np.float32]
    """(probability / the least nonzero probability in the buffer) ** -beta, so at most 1."""
    probabilities: NDArray[np.float64]
    mask: Any
    """Which places of a window hold real steps: an array, a dict like `window`, or None."""


class ReplayBuffer(Mutable):
    """The latest `capacity` steps that actors have added, for learners to sample.

    >>> buffer = shmres.ReplayBuffer(1000, {"obs": "float32", "action": "int64"}, [(4,), ()])
    >>> key = buffer.add({"obs": np.zeros(4), "action": 1})
    >>> buffer.sample(32).data["obs"].shape
    (32, 4)

    - `dtypes`, `shapes`, `names`: as for a queue, but shapes are fixed. None makes all scalars.
    - `alpha`: a step is drawn in proportion to its priority to this power, so 0 is uniform. One of
      priority 0 is never drawn.
    - `min_size`: samples wait until there are this many steps.
    - `samples_per_insert`: hold the steps sampled to this many times those added beyond
      `min_size`, by making the side that is ahead wait.
    - `tolerance`: how many sampled steps either side may be ahead. The default is 1,024, or 128
      times `samples_per_insert` if that is more.
    - `seed`: makes the same calls draw the same steps. None is random, and attaches to any.

    `Resource` explains the other keywords. All the memory is taken at creation.

    Whichever process is killed, no sampled row is torn, and at most the steps of that process's
    last call are lost. A `timeout` is in seconds: None waits for ever.
    """

    _core: ReplayCore
    _capacity: int
    _last_plan: tuple[str, SamplePlan] | None = None
    _links_were_checked = False

    def __init__(
        self,
        capacity: int,
        dtypes: Any,
        shapes: Any = None,
        names: Sequence[str] | None = None,
        *,
        alpha: float = 0.0,
        min_size: int = 1,
        samples_per_insert: float | None = None,
        tolerance: float | None = None,
        seed: int | None = None,
        container: str = "",
        shared_name: str = "",
        persist: bool = False,
        if_exists: IfExists = "attach",
        timeout: float | None = None,
    ) -> None:
        identity = self._identify(container, shared_name)
        options = alpha, min_size, samples_per_insert, tolerance, seed
        attributes = declare(self._label, capacity, dtypes, shapes, names, *options)
        self._open(identity, attributes, persist, if_exists, timeout)

    def add(
        self,
        step: Any,
        priority: float | None = None,
        *,
        after: int | None = None,
        last: bool = False,
        timeout: float | None = None,
    ) -> int:
        """Store a step, dropping the oldest if the buffer is full, and return its key.

        A `priority` of None is the largest so far, at first 1. `after` is the key of the step
        before it in its episode, where None or -1 starts one; `last` ends the episode. It waits
        only for the rate limit, and raises `CancelledError` if the buffer is closed.
        """
        if priority is not None and not isinstance(priority, float):
            priority = columns.one(self._label, "priority", priority, PRIORITY)
        if after is None:
            after = NO_STEP
        elif type(after) is not int or after.bit_length() > 63:
            after = int(columns.one(self._label, "after", after, KEY))
        if type(last) is not bool:
            last = columns.one(self._label, "last", last, FLAG)
        return self._core.add(step, priority, after, last, timeout)

    def add_many(
        self,
        steps: Any,
        priorities: Any = None,
        *,
        after: Any = None,
        last: Any = False,
        timeout: float | None = None,
    ) -> NDArray[np.int64]:
        """`add` each row of a batch, as from a vector of environments, and return their keys.

        `priorities`, `after` and `last` are each one value, or one for each row.
        """

        def describe(count: int) -> tuple[Array | None, Array, Array, Array]:
            keys = self._new_keys(count)
            ends = columns.each(self._label, "last", last, FLAG, (count,))
            previous = columns.predecessors(self._label, after, count)
            return self._priorities(priorities, count), previous, ends, keys

        return self._core.add_rows(steps, describe, False, timeout)

    def add_episode(
        self,
        steps: Any,
        priorities: Any = None,
        *,
        after: int | None = None,
        last: bool = True,
        timeout: float | None = None,
    ) -> NDArray[np.int64]:
        """Add a batch in which each row follows the one before, and return their keys.

        For a part of an episode, `after` is what the first row follows, and `last` says whether the
        final row ends it.
        """

        def describe(count: int) -> tuple[Array | None, Array, Array, Array]:
            keys = self._new_keys(count)
            end = columns.one(self._label, "last", last, FLAG)
            previous = NO_STEP if after is None else columns.one(self._label, "after", after, KEY)
            if end and not count and previous != NO_STEP:
                raise InvalidArgumentError(
                    f"the batch is empty, so it has no row to end the episode of step {previous}; "
                    f"give last=True with the episode's final step [{self._label}]"
                )
            return self._priorities(priorities, count), np.array(previous, KEY), np.array(end), keys

        return self._core.add_rows(steps, describe, True, timeout)

    def sample(
        self,
        n: int,
        *,
        beta: float = 0.4,
        window: Window | None = None,
        complete: bool = False,
        out: Any = None,
        timeout: float | None = None,
    ) -> ReplaySample:
        """Draw `n` steps, with replacement. Nothing is removed.

        `window=(-3, 1)` gives each field the three steps before the drawn one, itself, and one
        after; a dict gives windows by field. Where there is no such step, the nearest is repeated
        and `mask` is false. `complete=True` draws only steps whose windows lack nothing but what
        lies past an end of their episode. `out` gives arrays to fill, in a step's structure.

        It waits for `min_size`, for the rate limit and for a step that it can draw. If the buffer
        is closed, it raises `OutOfRangeError` instead.
        """
        count = n if type(n) is int and 0 < n <= self._capacity else self._batch_size("n", n, 1)
        beta = real(self._label, "beta", beta)
        if type(complete) is not bool:
            complete = columns.one(self._label, "complete", complete, FLAG)
        plan = self._sample_plan(count, window, out)
        if plan.has_neighbours and not self._links_were_checked:
            self._check_links()
        data, keys, weights, probabilities, masks = self._core.sample(
            count, beta, complete, plan, timeout
        )
        return ReplaySample(data, keys, weights, probabilities, plan.arrange(masks))

    def update_priorities(self, keys: Any, priorities: Any, *, timeout: float | None = None) -> int:
        """Set the priorities of steps, and return for how many of `keys` the step was still stored.

        `priorities` is one value, or one for each key. If a key repeats, its last priority stands.
        """
        keys = columns.as_array(self._label, "keys", keys, KEY)
        priorities = columns.each(self._label, "priorities", priorities, PRIORITY, keys.shape)
        return self._core.update(keys, priorities, timeout)

    def close(self, *, timeout: float | None = None) -> None:
        """End adds with `CancelledError`, and samples that would wait with `OutOfRangeError`."""
        self._core.close(timeout)

    def is_closed(self) -> bool:
        return self._core.is_closed()

    def size(self) -> int:
        """How many steps are stored, those of priority 0 included."""
        return self._core.size()

    def __len__(self) -> int:
        return self._core.size()

    def __bool__(self) -> bool:
        """True, even when it is empty."""
        return True

    @property
    def capacity(self) -> int:
        return self._capacity

    def stats(self) -> dict[str, Any]:
        """Fill, the steps added and sampled, priorities, and the time that each side has waited."""
        return super().stats() | {"capacity": self.capacity} | self._core.stats()

    def _batch_size(self, name: str, size: int, least: int) -> int:
        count = arguments.integer(self._label, name, size, least)
        if count > self.capacity:
            raise InvalidArgumentError(
                f"a batch of {count:,} is larger than the capacity of {self.capacity:,}; use "
                f"smaller batches, or a larger capacity [{self._label}]"
            )
        return count

    def _sample_plan(self, count: int, window: Window | None, out: Any) -> SamplePlan:
        """A learner asks for the same window every time, so its plan is kept."""
        if out is not None or not (window is None or type(window) in (tuple, dict)):
            return SamplePlan(self._schema, count, window, out)
        text, last = repr(window), self._last_plan  # Text, since the caller may change a dict.
        if last is None or last[0] != text:
            self._last_plan = last = text, SamplePlan(self._schema, count, window, None)
        return last[1]

    def _check_links(self) -> None:
        """Without `after=`, a stack of frames is one frame repeated, which looks like data."""
        if (size := self.size()) < min(self._capacity, _ENOUGH_TO_JUDGE):
            return
        if not self._core.has_links():
            raise FailedPreconditionError(
                f"none of the {size:,} stored steps follows another, so a window could only repeat "
                f"the drawn step; give each add the key of the step before as after=, or use "
                f"add_episode [{self._label}]"
            )
        self._links_were_checked = True

    def _new_keys(self, count: int) -> Array:
        return np.empty(self._batch_size("the number of steps", count, least=0), KEY)

    def _priorities(self, priorities: Any, count: int) -> Array | None:
        if priorities is None:
            return None
        return columns.each(self._label, "priorities", priorities, PRIORITY, (count,))

    def _plan(self, attributes: Settings) -> Settings:
        seed = attributes["seed"]
        return {"seed": int.from_bytes(os.urandom(8)) if seed is None else seed}

    def _bind(self, segment: Segment, *, create: bool) -> None:
        attributes, seed = self._spec.attributes, self._spec.details["seed"]
        self._schema, self._capacity = Schema(self._label, attributes), attributes["capacity"]
        self._core = ReplayCore(segment, self._schema, attributes, seed, create)

    def _differences(self, attributes: Settings) -> Settings:
        differences = super()._differences(attributes)
        if attributes["seed"] is None:
            differences.pop("seed", None)
        return differences
