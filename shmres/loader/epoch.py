"""The iterator over one epoch, which is where a sample counts as delivered."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

from shmres.errors import FailedPreconditionError
from shmres.loader.crew import Message
from shmres.loader.engine import Engine
from shmres.loader.progress import Progress


class Epoch:
    """After any exception the workers are gone, and the progress is that of the last batch."""

    def __init__(
        self,
        engine: Engine,
        seed: int,
        progress: Progress,
        steps: int | None,
        deliver: Callable[[Message], Any],
    ) -> None:
        self._engine, self._progress, self._deliver = engine, progress, deliver
        try:
            self._messages = engine.begin(seed, progress)
        except BaseException:
            engine.stop_workers()
            raise
        self._run = engine.run
        if steps is not None:
            self._messages = _exactly(steps, self._messages)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        engine, progress = self._engine, self._progress
        if progress.finished:
            raise StopIteration
        if self._run != engine.run:
            raise FailedPreconditionError(
                "Loader: this epoch was ended by an error, by close() or by a later iter(); "
                "iterate over the loader again"
            )
        engine.asked_at = time.monotonic()
        try:
            if (message := next(self._messages, None)) is None:
                engine.finish()
            else:
                batch = self._deliver(message)
        except BaseException:
            self._run = -1
            engine.stop_workers()
            raise
        if message is None:
            progress.finished = True
            raise StopIteration
        # Commit. No call lies between here and the caller, so no signal handler can run there.
        progress.delivered, progress.in_hand = progress.delivered + message[0]["count"], ()
        return batch


def _exactly(steps: int, messages: Iterator[Message]) -> Iterator[Message]:
    """Nobody knows a stream's share ahead, so cut it short or repeat its last batch."""
    last = None
    for message in itertools.islice(itertools.chain(messages, itertools.repeat(None)), steps):
        if (last := message or last) is None:
            raise FailedPreconditionError(
                "Loader: this rank got no batch at all, so it cannot keep step with the others; "
                'use fewer ranks, or remainder="uneven"'
            )
        yield last
