"""An epoch with no workers: the trainer makes each batch when it asks for it."""

import time
from typing import Any

from shmres.loader import generators
from shmres.loader.bookmark import Bookmark, Reply
from shmres.loader.config import Config
from shmres.loader.meter import STARTED, Meter
from shmres.loader.progress import Progress
from shmres.loader.recipe import Seat
from shmres.loader.routes.orders import Orders
from shmres.loader.routes.route import END, Route
from shmres.loader.sources import Stream
from shmres.loader.sources.fetcher import Fetcher


class InlineRoute(Route):
    def __init__(
        self, config: Config, progress: Progress, seed: int, orders: Orders, is_there: bool
    ) -> None:
        super().__init__(config, progress, seed)
        self._orders, self._is_there = orders, is_there
        self.meter = Meter()
        self.meter.cells[STARTED] = time.monotonic_ns()
        self._stopwatch = self.meter.stopwatch(0)
        seat = Seat(config.ranks.rank, len(config.ranks))
        self._fetcher: Fetcher = config.source.fetcher(config.recipe, seat, self._stopwatch)
        self._step, self._early = self.place.steps, set(progress.early)
        self._is_ready = False

    def start(self) -> None:
        start = self._start_for(0, is_there=self._is_there)
        self.config.recipe.framework.start_inline(start.shared_seed)
        start = start._replace(told_epoch=None if self._is_there else start.told_epoch)
        bookmark = start.bookmark or Bookmark()
        if self._is_stream and not (bookmark.since or bookmark.snapshot or bookmark.has_ended):
            # Its start, to be skipped from. These are the trainer's, so none is restored for it.
            start = start._replace(bookmark=bookmark._replace(generators=None))
            saved, source, snapshot = generators.save(), self.config.source, None
            if isinstance(source, Stream) and self.place.bookmarks[0] == Bookmark():
                snapshot = source.first_snapshot(self.config.recipe)
            reply = self._fetcher.begin(start)._replace(generators=saved, snapshot=snapshot)
            self.place = self.place._replace(bookmarks=(self.place.bookmarks[0].begun(reply),))
            self.progress.place = self.place
        else:
            with generators.globals_kept():
                self._fetcher.begin(start)

    def next(self) -> Any:
        self._quiet_since = time.monotonic()
        while not self._is_ready:
            self._is_ready = self._orders.get_ready()
            self._check_timeout()
        while (order := self._orders.next()) is not None:
            step, self._step = self._step, self._step + 1
            if step in self._early:
                self._passed[step] = order[1:]
                continue
            reply = Reply()
            self._stopwatch.start_work()
            try:
                if self.config.recipe.deterministic:
                    with generators.globals_kept():
                        reply = self._fetcher.fetch(order[0])
                else:
                    reply = self._fetcher.fetch(order[0])
            finally:
                self._stopwatch.end_work()
                self._pass(step, order, 0, reply)
            return END if reply.has_ended else reply.batch
        return END
