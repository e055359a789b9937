"""What a kill may leave of each call on a replay buffer."""

from functools import partial

import numpy as np
from scenarios import PATIENCE, Case, failing, scenario

from shmres import DeadlineExceededError, ReplayBuffer

WIDTHS = {"small": 2, "large": 1100}  # large ones are copied outside the lock
SIZES = [(size,) for size in WIDTHS]
CAPACITY = 4


class Steps:
    """A buffer that has wrapped, and holds steps 5 to 8 of one episode. A step is its key."""

    def __init__(self, size="small", **options):
        self.width = WIDTHS[size]
        self.buffer = ReplayBuffer(CAPACITY, int, (self.width,), alpha=1, seed=1, **options)
        for key in range(9):
            self.buffer.add(self.rows(key)[0], 1, after=key - 1)

    def rows(self, *keys):
        return np.repeat(np.array(keys)[:, None], self.width, axis=1)

    def stored(self):
        """By key: the step's priority, and the keys of its neighbours or else its own."""
        found, total = {}, self.buffer.stats()["total_priority"]
        while len(found) < CAPACITY:
            sample = self.buffer.sample(CAPACITY, window=(-1, 1), timeout=PATIENCE)
            for key, rows, chance in zip(
                sample.keys, sample.data, sample.probabilities, strict=True
            ):
                assert np.array_equal(rows, self.rows(rows[0, 0], key, rows[2, 0])), "torn"
                found[key] = (round(chance * total), rows[0, 0], rows[2, 0])
        return found

    def contents(self):
        self.buffer._core.check()
        found, stats = self.stored(), self.buffer.stats()
        assert stats["adds_pending"] == stats["samples_pending"] == 0
        for key in range(stats["added"], stats["added"] + 2 * CAPACITY):  # through every cell
            assert self.buffer.add(self.rows(key)[0], 1, timeout=PATIENCE) == key
        self.stored(), self.buffer._core.check()
        return found

    def case(self, operation, outcomes, observe=None):
        return Case(operation, observe or self.contents, outcomes, self.buffer.stats)


def episode(*priorities):
    """What `stored` gives if the episode's steps, from key 5 on, had these priorities."""
    keys = range(5, 5 + len(priorities))[-CAPACITY:]
    return {k: (priorities[k - 5], max(k - 1, keys[0]), min(k + 1, keys[-1])) for k in keys}


HELD = (1, 1, 1, 1)


@scenario(*SIZES)
def replay_add(size):
    steps = Steps(size)
    add = partial(steps.buffer.add, steps.rows(9)[0], 3, after=8)
    return steps.case(add, [episode(*HELD), episode(*HELD, 3)])


@scenario(*SIZES)
def replay_add_episode(size):
    steps = Steps(size)
    add = partial(steps.buffer.add_episode, steps.rows(9, 10), [2, 3], after=8)
    return steps.case(add, [episode(*HELD), episode(*HELD, 2), episode(*HELD, 2, 3)])


@scenario()
def replay_add_many():
    steps = Steps()
    add = partial(steps.buffer.add_many, steps.rows(9, 10), [2, 3], after=[8, None])
    both = {7: (1, 7, 8), 8: (1, 7, 9), 9: (2, 8, 9), 10: (3, 10, 10)}
    return steps.case(add, [episode(*HELD), episode(*HELD, 2), both])


@scenario()
def replay_update_priorities():
    steps = Steps()
    update = partial(steps.buffer.update_priorities, [5, 0, 8], [2, 9, 3])
    return steps.case(update, [episode(*HELD), episode(2, 1, 1, 1), episode(2, 1, 1, 3)])


@scenario()
def replay_sample():
    steps = Steps()
    return steps.case(
        partial(steps.buffer.sample, 3, window=(-1, 2), complete=True),
        [(0, episode(*HELD)), (3, episode(*HELD))],
        lambda: (steps.buffer.stats()["sampled"], steps.contents()),
    )


@scenario()
def replay_wait_to_sample():
    steps = Steps()
    wait = partial(steps.buffer.sample, 1, window=(0, 9), complete=True, timeout=0)
    return steps.case(partial(failing, DeadlineExceededError, wait), [episode(*HELD)])


@scenario()
def replay_wait_to_add():
    steps = Steps("large", samples_per_insert=1, tolerance=7)
    wait = partial(steps.buffer.add, steps.rows(9)[0], timeout=0)

    def observe():
        steps.buffer.sample(2, timeout=PATIENCE), steps.buffer._core.check()
        key = steps.buffer.add(steps.rows(9)[0], timeout=PATIENCE)
        return key, steps.buffer.stats()["adds_pending"]

    return steps.case(partial(failing, DeadlineExceededError, wait), [(9, 0)], observe)


@scenario()
def replay_close():
    steps = Steps()
    return steps.case(
        steps.buffer.close,
        [(episode(*HELD), False), (episode(*HELD), True)],
        lambda: (steps.stored(), steps.buffer.is_closed()),
    )
