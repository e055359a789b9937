"""What the routes that have workers share: waiting for them, and replacing the dead."""

import time
import warnings

from shmres.loader.failures import Unrepeatable
from shmres.loader.meter import Meter
from shmres.loader.orders import Order
from shmres.loader.place import Place
from shmres.loader.routes.route import Route
from shmres.loader.worker import BEGIN, FETCH, sample_in_hand
from shmres.workers.board import IDLE, IN_HAND, STARTING
from shmres.workers.failures import WorkerLost
from shmres.workers.supervisor import Death, Supervisor, Task

PATIENCE = 2.0  # seconds for a worker to put down unwanted work, before it is killed

_FATAL_DEATHS = 3  # on one sample, or in starting, with no progress in between
_FATAL_DEATHS_ON_A_BATCH = 10  # wherever in it; more, as kills from outside may add up here


class HealingRoute(Route):
    def __init__(self, order: Order, workers: Supervisor, replaced: list[int]) -> None:
        """The slots of replaced workers go into `replaced`."""
        super().__init__(order, Meter(workers.board.cells.obj))
        self.workers, self._replaced = workers, replaced
        self._trials: dict[int, Task] = {}
        self._have_taken: set[int] = set()
        """The slots on trial whose dead workers had taken samples for a first batch."""

    def can_go_on(self) -> bool:
        return self.is_sound and self.workers.has_lost_nothing()

    def _place_now(self, slot: int) -> Place:
        """After all that the worker has done, delivered or not."""
        raise NotImplementedError

    def _put(self, slot: int, place: Place) -> None:
        """Have a new worker go to that place, and do what its predecessor had left."""
        raise NotImplementedError

    def _begin(self, slot: int, place: Place) -> Task:
        return self.workers.send(slot, (BEGIN, self._start_for(place)))

    def _receive(self, timeout: float) -> Task | None:
        workers, was_sound = self.workers, self.is_sound
        if task := workers.receive(timeout):
            self._quiet_since = time.monotonic()
            if task.message[0] != BEGIN or not workers.owed(task.slot):
                workers.note_progress(task.slot)
        if self._trials or workers.deaths:
            self.is_sound = False
            self._end_trials()
            news = []
            while workers.deaths:
                news.append(self._heal(workers.deaths.popleft()))
            self.is_sound = was_sound
            for text in news:
                self._quiet_since = time.monotonic()
                warnings.warn(f"{text}; another takes over its work", RuntimeWarning, stacklevel=1)
        return task

    def _heal(self, death: Death) -> str:
        slot, message = death.slot, death.task.message if death.task else None
        on = sample_in_hand(self.plan, death.in_hand, message)
        text, place = f"Loader: worker {slot} {death.fate}{on}", self._place_now(slot)
        if death.in_hand != IDLE and death.streak.count(death.in_hand) >= _FATAL_DEATHS:
            raise WorkerLost(f"{text}, as did the {_FATAL_DEATHS - 1} workers before it")
        if len(death.streak) >= _FATAL_DEATHS_ON_A_BATCH:
            raise WorkerLost(
                f"{text}, and {_FATAL_DEATHS_ON_A_BATCH} have now died on the same batch; look at "
                f"collate_fn, and at whether a batch fits in memory"
            )
        if self.plan.replay is False and place.made and not (place.snapshots or place.has_ended):
            raise WorkerLost(f"{text}, and its iterable has no state, and replay=False was given")
        try:
            self.workers.replace(slot)
        except WorkerLost as error:
            raise WorkerLost(f"{text}, and {error}") from None
        self._replaced.append(slot)
        was_at_work = message is not None and death.in_hand != STARTING
        if (was_at_work or slot in self._trials) and self._is_unproven(slot, place):
            self._have_taken |= {slot} if death.in_hand > 0 and not self.plan.drop_last else set()
            self._begin(slot, place)
            self._trials[slot] = self.workers.send(slot, (FETCH, None, None))
        else:
            self._put(slot, place)
        return text

    def _is_unproven(self, slot: int, place: Place) -> bool:
        """A stream that has given nothing has no fingerprint, yet it may have used samples up."""
        is_known = self.plan.source.takes_keys or self.plan.replay
        return not (is_known or place.made or place.has_ended)

    def _end_trials(self) -> None:
        """One worker has made the first batch on trial. Now another must make the same."""
        for slot, task in list(self._trials.items()):
            if task.frame is not None:
                del self._trials[slot]
                note = task.note or {}
                if slot in self._have_taken and "has_ended" in note:
                    raise Unrepeatable(
                        f"Loader: worker {slot} died with samples in hand, and its iterable gave "
                        f"none when it was run again; give it state_dict() and load_state_dict()"
                    )
                first = None if note.get("states") else note.get("first")
                self.workers.replace(slot)
                self._put(slot, self._place_now(slot)._replace(first=first))

    def _check_workers(self, slot: int | None) -> None:
        """Between looks at something that has not come yet, from that worker or from any."""
        workers = self.workers
        workers.watch()
        if self.plan.timeout and time.monotonic() - self._quiet_since > self.plan.timeout:
            busy = [
                f"worker {one} is still working"
                + sample_in_hand(self.plan, workers.board.rows[one][IN_HAND], task.message)
                for one in (range(workers.size) if slot is None else [slot])
                if (task := workers.owed(one))
            ]
            workers.is_troubled = True
            self._check_timeout(f": {', '.join(busy[:8])}" if busy else "")
