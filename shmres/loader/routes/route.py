"""What every route does for its epoch."""

import time
from typing import Any

from shmres.loader.bookmark import Reply
from shmres.loader.config import Config
from shmres.loader.failures import TimedOut
from shmres.loader.generators import mixed_seed
from shmres.loader.meter import Meter
from shmres.loader.progress import Place, Progress, SamplerPlace
from shmres.loader.recipe import Start
from shmres.loader.routes.orders import Order

END: Any = object()
"""In place of a batch."""


class Route:
    meter: Meter

    def __init__(self, config: Config, progress: Progress, seed: int) -> None:
        self.config, self.progress, self._seed = config, progress, seed
        self.place = progress.place
        """Ahead of the progress by the batch in hand, and by any that failed."""
        self._passed: dict[int, tuple[int, SamplerPlace]] = {}
        self._is_stream = config.is_stream
        self._quiet_since = time.monotonic()

    def start(self) -> None:
        raise NotImplementedError

    def next(self) -> Any:
        """The next batch, or END."""
        raise NotImplementedError

    def can_go_on(self) -> bool:
        """After `next` has raised."""
        return not self.config.gathers  # whose marks would count the failed batch

    def finish(self) -> None:
        """After this rank's last batch."""

    def _pass(self, step: int, order: Order, slot: int, reply: Reply) -> None:
        """Count a reply as delivered."""
        delivered, steps, sampler, _, bookmarks, _ = self.place
        if bookmarks:
            bookmark = bookmarks[slot].after(reply, order[0])
            bookmarks = (*bookmarks[:slot], bookmark, *bookmarks[slot + 1 :])
        if self._is_stream:
            delivered, steps = delivered + reply.size, steps + (not reply.has_ended)
        else:
            self._passed[step] = order[1:]
            if step != steps:
                self.progress.early.append(step)
            while steps in self._passed:
                size, sampler = self._passed.pop(steps)
                delivered, steps = delivered + size, steps + 1
        turn = (slot + 1) % max(self.config.workers, 1)
        self.place = Place(delivered, steps, sampler, turn, bookmarks, len(self.progress.early))

    def _start_for(self, slot: int, *, is_there: bool, salt: tuple[int, ...] = ()) -> Start:
        """`is_there` if the worker has lived through all that its bookmark tells of."""
        progress, place = self.progress, self.progress.place
        if self._is_stream and not self.config.pool_size:  # It must repeat itself to be skipped.
            salt = (0,) if progress.worker_seed is None else ()
        elif progress.worker_seed is None:
            salt = (place.delivered, *salt)
        elif progress.was_loaded or salt:
            is_untouched = not (place.steps or progress.has_old_seed or salt)
            salt = (
                () if is_untouched else (self.config.own_rank, progress.epoch, place.steps, *salt)
            )
        bookmark = None if is_there or not self.place.bookmarks else self.place.bookmarks[slot]
        seeds = progress.worker_seed, progress.shared_seed
        if progress.worker_seed is None:
            seeds = None, mixed_seed(self._seed, progress.epoch)
        return Start(self._seed, progress.epoch, salt, *seeds, progress.told_epoch, bookmark)

    def _check_timeout(self, culprit: str = "") -> None:
        timeout = self.config.timeout
        if timeout and time.monotonic() - self._quiet_since > timeout:
            raise TimedOut(f"DataLoader timed out after {timeout} seconds{culprit}")
