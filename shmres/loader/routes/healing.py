"""What the routes that have workers share: waiting for them, and replacing the dead."""

import time
import warnings
from typing import Any

from shmres.loader import in_hand
from shmres.loader.failures import Unrepeatable, about
from shmres.loader.meter import Meter
from shmres.loader.orders import Order
from shmres.loader.place import Place
from shmres.loader.routes.route import Route
from shmres.loader.skipping import Skips, number_for
from shmres.loader.worker import BEGIN, FETCH, SHUN, keys_in
from shmres.workers.board import IDLE, IN_HAND, SINCE, STARTING
from shmres.workers.failures import WorkerLost
from shmres.workers.supervisor import Death, Supervisor, Task

PATIENCE = 2.0  # seconds for a worker to put down unwanted work, before it is killed

_LONG_WAIT = 60.0  # seconds for one sample, after which the trainer says which it is
_FATAL_DEATHS = 3  # on one sample, or in starting, with no progress in between
_FATAL_DEATHS_ON_A_BATCH = 10  # wherever in it; more, as kills from outside may add up here


class HealingRoute(Route):
    def __init__(
        self, order: Order, workers: Supervisor, replaced: list[int], skips: Skips
    ) -> None:
        """The slots of replaced workers go into `replaced`."""
        super().__init__(order, Meter(workers.board.cells.obj), skips)
        workers.time_limit = self.plan.sample_timeout
        self.workers, self._replaced = workers, replaced
        self._trials: dict[int, Task] = {}
        self._have_taken: set[int] = set()
        """The slots on trial whose dead workers had taken samples for a first batch."""
        self._reported: set[int] = set()
        """The steps that have been waited for too long, by when they began."""

    def can_go_on(self) -> bool:
        return self.is_sound and self.workers.has_lost_nothing()

    def _place_now(self, slot: int) -> Place:
        """After all that the worker has done, delivered or not."""
        raise NotImplementedError

    def _put(self, slot: int, place: Place) -> None:
        """Have a new worker go to that place, and do what its predecessor had left."""
        raise NotImplementedError

    def _begin(self, slot: int, place: Place) -> Task:
        is_wary = self.plan.max_skipped > 0 and self.workers.has_died_lately(slot)
        return self.workers.send(slot, (BEGIN, self._start_for(place, is_wary=is_wary)))

    def _receive(self, timeout: float) -> Task | None:
        workers, was_sound = self.workers, self.is_sound
        if task := workers.receive(timeout):
            self._quiet_since = time.monotonic()
            if task.message[0] not in (BEGIN, SHUN) or not workers.owed(task.slot):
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
                warnings.warn(text, RuntimeWarning, stacklevel=1)
        return task

    def _heal(self, death: Death) -> str:
        slot, message = death.slot, death.task.message if death.task else None
        key, stack = in_hand.key_of(death.in_hand, keys_in(message)), death.stack or ""
        on = in_hand.in_words(self.plan, death.in_hand, keys_in(message))
        text, place = f"Loader: worker {slot} {death.fate}{on}", self._place_now(slot)
        news = None
        if key is not None and _is_fatal(death) and self._skips.has_room_for(self.plan, key):
            news = self._leave_out(death, key)
        elif cause := self._cause_to_give_up(death, place):
            raise about(key, WorkerLost(f"{text}, {cause}{stack}"))
        try:
            self.workers.replace(slot)
        except WorkerLost as error:
            raise about(key, WorkerLost(f"{text}, and {error}{stack}")) from None
        self._replaced.append(slot)
        was_at_work = message is not None and death.in_hand != STARTING
        if (was_at_work or slot in self._trials) and self._is_unproven(slot, place):
            self._have_taken |= {slot} if death.in_hand > 0 and not self.plan.drop_last else set()
            self._begin(slot, place)
            self._trials[slot] = self.workers.send(slot, (FETCH, None, None))
        else:
            self._put(slot, place)
        return (news or f"{text}; another takes over its work") + stack

    def _leave_out(self, death: Death, key: Any) -> str | None:
        """Returns what to say of it, unless another worker has met it first."""
        self.workers.note_progress(death.slot)
        for slot in range(self.workers.size):
            self.workers.send(slot, (SHUN, [number_for(key)]))
        reason = f"{_FATAL_DEATHS} workers died on it, and the last {death.fate}"
        return self._skips.admit(self.plan, key, reason, is_fatal=True)

    def _cause_to_give_up(self, death: Death, place: Place) -> str | None:
        if _is_fatal(death):
            is_of_a_batch = death.stack is not None and in_hand.is_several(death.in_hand)
            hint = "; one call makes the whole batch, and sample_timeout must allow for that"
            return f"as did the {_FATAL_DEATHS - 1} workers before it{hint * is_of_a_batch}"
        if len(death.streak) >= _FATAL_DEATHS_ON_A_BATCH:
            return (
                f"and {_FATAL_DEATHS_ON_A_BATCH} have now died on the same batch; look at "
                f"collate_fn, and at whether a batch fits in memory"
            )
        if self.plan.replay is False and place.made and not (place.snapshots or place.has_ended):
            return "and its iterable has no state, and replay=False was given"
        return None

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
        workers, waited = self.workers, time.monotonic() - self._quiet_since
        workers.watch()
        awaited = [one for one in range(workers.size) if slot in (None, one) and workers.owed(one)]
        if self.plan.timeout and waited > self.plan.timeout:
            workers.is_troubled = True
            busy = [f"worker {one} is still working{self._in_hand(one)[0]}" for one in awaited[:8]]
            culprits = f": {', '.join(busy)}{workers.stack_of(awaited[0])}" if busy else ""
            self._check_timeout(culprits, self._in_hand(awaited[0])[1] if busy else None)
        if waited > _LONG_WAIT and not self.plan.sample_timeout:
            self._report_long_steps(awaited)

    def _report_long_steps(self, slots: list[int]) -> None:
        board = self.workers.board
        for slot in slots:
            since, seconds = board.rows[slot][SINCE], board.seconds_in_hand(slot)
            if seconds > _LONG_WAIT and since not in self._reported:
                self._reported.add(since)
                warnings.warn(
                    f"Loader: worker {slot} has spent {seconds:.0f} s{self._in_hand(slot)[0]}; "
                    f"sample_timeout= would have it replaced{self.workers.stack_of(slot)}",
                    RuntimeWarning,
                    stacklevel=1,
                )

    def _in_hand(self, slot: int) -> tuple[str, Any]:
        """In words, and as a key."""
        number, task = self.workers.board.rows[slot][IN_HAND], self.workers.owed(slot)
        keys = keys_in(task.message if task else None)
        return in_hand.in_words(self.plan, number, keys), in_hand.key_of(number, keys)


def _is_fatal(death: Death) -> bool:
    return death.in_hand != IDLE and death.streak.count(death.in_hand) >= _FATAL_DEATHS
