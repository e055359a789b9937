"""No row is torn and nothing hangs, while actors overwrite, stop and die."""

import random
import time

import numpy as np
import pytest
from support import DEADLINE, Child, ledger, until

from shmres import DeadlineExceededError, ReplayBuffer


def act(buffer, width, first):
    """Adds one long episode. Every number in a step is one more than those in the step before."""
    key, number = None, first
    while True:
        key = buffer.add(np.full(width, number), after=key)
        rows = np.repeat(number + np.arange(1, 4)[:, None], width, axis=1)
        key, number = buffer.add_episode(rows, after=key, last=False)[-1], number + 4


def learn(buffer, batches, place):
    while True:
        sample = buffer.sample(16, window=(-1, 1), complete=bool(place), timeout=DEADLINE)
        lowest, highest = sample.data.min(axis=2), sample.data.max(axis=2)
        assert np.array_equal(lowest, highest), "a step is torn"
        assert (lowest - lowest[:, 1:2] == sample.mask * [-1, 0, 1]).all(), "a window is torn"
        buffer.update_priorities(sample.keys, 1 + sample.keys % 5)
        batches[place] += 1


@pytest.mark.parametrize("width", [1000, 8192], ids=["8 KB", "64 KB"])
@pytest.mark.parametrize("kills", [12, pytest.param(1000, marks=pytest.mark.slow)])
def test_no_row_is_torn_while_actors_overwrite_and_are_killed(width, kills):
    buffer, batches = ReplayBuffer(64, int, (width,), alpha=1), ledger(2)
    learners = [Child(learn, buffer, batches, place) for place in range(2)]
    actors, chance = [Child(act, buffer, width, -n << 32) for n in (1, 2)], random.Random(0)

    def until_all_have_moved():
        added, learnt = buffer.stats()["added"], batches.copy()
        for learner in learners:
            if not learner.process.is_alive():
                learner.result()
        until(lambda: buffer.stats()["added"] > added + 64 and (batches > learnt).all())

    for kill in range(kills):
        time.sleep(chance.random() / 200)
        actors.pop(0).kill()
        actors.append(Child(act, buffer, width, kill << 32))
        if kill % 4 == 3:
            until_all_have_moved()
    for child in actors + learners:
        assert child.process.is_alive()
        child.kill()
    buffer._core.check()
    print(f"{batches.sum():,} batches, while {buffer.stats()['added']:,} steps were added")


def test_actors_that_are_stopped_while_they_copy_hold_up_nobody():
    """There are more of them than the buffer has spare cells."""
    width = 2**18
    buffer, step = ReplayBuffer(4, int, (width,)), np.full(width, -1)

    def add_for_ever():
        while True:
            buffer.add(step)

    actors, held_up = [], 0
    for number in range(4):
        added = buffer.stats()["added"]
        actors.append(Child(add_for_ever))
        until(lambda: buffer.stats()["added"] > added + 1)  # noqa: B023
        actors[-1].stop()
        try:
            buffer.add_many(np.full((4, width), number), timeout=0)
        except DeadlineExceededError:  # With no spare left, it was copying under the lock.
            actors.pop().kill()
            held_up += 1
        else:
            assert (buffer.sample(4).data == number).all()
    assert held_up < 4
    for actor in actors:
        actor.resume()
    until(lambda: (buffer.sample(4).data == -1).all())
    buffer._core.check()
