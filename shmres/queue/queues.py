"""The two kinds of queue, which differ only in the order of their elements."""

import os
from collections.abc import Sequence
from typing import Any, Literal

from shmres._core.queue.calls import CELL_LIMIT
from shmres.errors import InvalidArgumentError
from shmres.queue.calls import QueueCalls
from shmres.store import arguments
from shmres.store.resource import IfExists
from shmres.store.spec import Settings

OnWorkerError = Literal["raise", "continue"]


class FIFOQueue(QueueCalls):
    """A queue that gives the oldest element first.

    >>> queue = shmres.FIFOQueue(8)
    >>> queue.enqueue_many(["a", "b"])
    >>> queue.dequeue()
    'a'

    - `capacity`: how many elements it holds; None or a negative number is unbounded.
    - `dtypes`: None takes any value that pickles, and makes batches lists. Otherwise, for each
      component a numpy dtype, `bytes`, `str` or `object`: a list, a dict by name, or just one.
    - `shapes`: likewise. A dimension of None or -1 varies by element; None allows any shape.
    - `names`: makes elements dicts.
    - `producers`: close once this many `producer()` blocks have ended cleanly.
    - `on_worker_error`: `"raise"` WorkerError when a producer fails, or `"continue"`.
    - `max_bytes`: the most memory that the elements may take.
    - `max_deliveries`: set an element aside once this many of its leases have failed; None never.

    `Resource` explains the other keywords.

    A typed element is a dict if the components have names, a tuple if there are several, and else
    the bare value. A batch has the same structure, with one more leading axis on each value.

    Whichever process is killed, no element is torn or delivered twice, and at most the elements of
    that process's last call are lost; with `lease()`, none are. A `timeout` is in seconds: None
    waits for ever.
    """

    def __init__(
        self,
        capacity: int | None,
        dtypes: Any = None,
        shapes: Any = None,
        names: Sequence[str] | None = None,
        *,
        producers: int | None = None,
        on_worker_error: OnWorkerError = "raise",
        max_bytes: int | None = None,
        max_deliveries: int | None = 3,
        container: str = "",
        shared_name: str = "",
        persist: bool = False,
        if_exists: IfExists = "attach",
        timeout: float | None = None,
    ) -> None:
        identity = self._identify(container, shared_name)
        attributes = self._declare(
            capacity, dtypes, shapes, names, producers, on_worker_error, max_bytes, max_deliveries
        )
        self._open(identity, attributes, persist, if_exists, timeout)


class RandomShuffleQueue(QueueCalls):
    """A queue that gives a random element each time.

    >>> queue = shmres.RandomShuffleQueue(8, 0, "int64", ())
    >>> queue.enqueue_many([1, 2, 3])
    >>> sorted(queue.dequeue_many(3).tolist())
    [1, 2, 3]

    While it is open, `min_after_dequeue` elements always stay behind, so that there is a pool to
    draw from. The same `seed`, `seed2` and sequence of calls give TensorFlow's order, bit for bit;
    `seed=None` is random, and attaches to a queue of any seed.

    `FIFOQueue` explains the other arguments.
    """

    def __init__(
        self,
        capacity: int | None,
        min_after_dequeue: int,
        dtypes: Any = None,
        shapes: Any = None,
        names: Sequence[str] | None = None,
        seed: int | None = None,
        *,
        seed2: int = 0,
        producers: int | None = None,
        on_worker_error: OnWorkerError = "raise",
        max_bytes: int | None = None,
        max_deliveries: int | None = 3,
        container: str = "",
        shared_name: str = "",
        persist: bool = False,
        if_exists: IfExists = "attach",
        timeout: float | None = None,
    ) -> None:
        identity = self._identify(container, shared_name)
        attributes = self._declare(
            capacity, dtypes, shapes, names, producers, on_worker_error, max_bytes, max_deliveries
        )
        attributes |= self._declare_shuffle(attributes["capacity"], min_after_dequeue, seed, seed2)
        self._open(identity, attributes, persist, if_exists, timeout)

    @property
    def min_after_dequeue(self) -> int:
        """How many elements stay behind until the queue is closed."""
        floor: int = self._spec.attributes["min_after_dequeue"]
        return floor

    def _declare_shuffle(
        self, capacity: int | None, min_after_dequeue: int, seed: int | None, seed2: int
    ) -> Settings:
        floor = arguments.integer(self._label, "min_after_dequeue", min_after_dequeue)
        if floor >= (capacity or CELL_LIMIT):
            raise InvalidArgumentError(
                f"min_after_dequeue must be less than the capacity, so at most "
                f"{(capacity or CELL_LIMIT) - 1:,}, not {floor:,} [{self._label}]"
            )
        return {
            "min_after_dequeue": floor,
            "seed": None if seed is None else self._seed("seed", seed),
            "seed2": self._seed("seed2", seed2),
        }

    def _seed(self, name: str, value: int) -> int:
        return arguments.integer(self._label, name, value, -(2**63), 2**64 - 1) % 2**64

    def _plan(self, attributes: Settings) -> Settings:
        seed = attributes["seed"]
        seeds = (int.from_bytes(os.urandom(8)) if seed is None else seed, attributes["seed2"])
        return super()._plan(attributes) | {"seeds": seeds}

    def _differences(self, attributes: Settings) -> Settings:
        ignored = ("seed", "seed2") if attributes["seed"] is None else ()
        return super()._differences({k: v for k, v in attributes.items() if k not in ignored})
