"""What a pool's worker does with each message."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from shmres.pool import shipping
from shmres.pool.board import ITEM
from shmres.store.sending import ANYONE
from shmres.values import pickling
from shmres.workers import frames
from shmres.workers.board import IN_HAND, IS_STARTING, SINCE
from shmres.workers.child import Child
from shmres.workers.failures import Failure

ONE, STAR, CALL = range(3)
"""What an item is: the one argument, all of them, or a pair of them and the keywords."""
IN_SENDING = "sending its result"


class Worker:
    """Its first message is empty, and the reply says that it is ready, or why not."""

    def __init__(self, initializer: Callable[[], object] | None, child: Child) -> None:
        self._row, self._initializer = child.board.rows[child.slot], initializer
        self._name, self._taken = f"worker {child.slot} of the pool", -1
        self._row[SINCE] = self._row[IS_STARTING] = 0  # An initializer may take any time.

    def answer(self, message: Any) -> frames.Pickled:
        self._taken += 1
        try:
            results = self._run(message) if self._taken else self._initialize()  # type: ignore[func-returns-value]
        except BaseException as error:
            return frames.dumps(self._failure(error, None))
        return shipping.dumps(results, ANYONE, [])

    def failure(self, error: Exception) -> Failure:
        return self._failure(error, IN_SENDING)

    def note(self) -> None:
        """It has none. But the result has been pickled by now, so the task's time ends here."""
        self._row[SINCE] = 0

    def close(self) -> None:
        pass

    def _initialize(self) -> None:
        if self._initializer:
            self._initializer()
        self._row[IN_HAND] = 0

    def _run(self, message: Any) -> list[Any]:
        row, results = self._row, []
        # Commit. Killed before: the task has not begun, and is not charged. After: it is.
        row[ITEM], row[SINCE], row[IN_HAND] = 0, time.monotonic_ns(), self._taken
        reference, form, items = message.open(pickling.loads)
        function = shipping.function_of(reference)
        for place, item in enumerate(items):
            row[ITEM], row[SINCE] = place, time.monotonic_ns()
            if form == ONE:
                results.append(function(item))
            else:
                results.append(function(*item) if form == STAR else function(*item[0], **item[1]))
        return results

    def _failure(self, error: BaseException, stage: str | None) -> Failure:
        failure = Failure.of(error, f"{self._name}, {stage}" if stage else self._name, stage)
        if failure.original is None:  # Its class may have come by value.
            with contextlib.suppress(Exception):
                return failure._replace(original=shipping.dumps_by_value(error))
        return failure
