"""Who waits for whom: `min_size`, the rate limit and closing."""

import contextlib
import itertools
import json
import time
from functools import partial

import numpy as np
import pytest
from support import DEADLINE, Child, in_thread, started, until, until_stat
from test_contract.test_tools import command

from shmres import CancelledError, DeadlineExceededError, OutOfRangeError, ReplayBuffer

SIZES = pytest.mark.parametrize("width", [1, 1100], ids=["small", "large"])


def limited(tolerance=16, width=1, **options):
    return ReplayBuffer(100, int, (width,), samples_per_insert=8, tolerance=tolerance, **options)


def calls_until_it_waits(call):
    for count in range(10_000):
        try:
            call(timeout=0)
        except DeadlineExceededError:
            return count
    raise AssertionError("it never waited")


@SIZES
def test_each_side_waits_exactly_when_it_is_already_too_far_ahead(width):
    buffer = limited(width=width, min_size=5)
    add, sample = partial(buffer.add, np.ones(width, int)), partial(buffer.sample, 1)
    add(), add(), add(), add()
    with pytest.raises(DeadlineExceededError, match="min_size=5 steps, of which there are 4"):
        sample(timeout=0)
    assert calls_until_it_waits(add) == 4  # to a surplus of 24
    assert calls_until_it_waits(sample) == 41  # to -17
    with pytest.raises(DeadlineExceededError, match="more to be added: 8 steps were added and 41"):
        sample(timeout=0)
    assert len(buffer.add_many(np.ones((100, width), int), timeout=0)) == 100
    with pytest.raises(DeadlineExceededError, match="more to be sampled"):
        add(timeout=0)


def keep_calling(call, pause=0):
    with contextlib.suppress(CancelledError, OutOfRangeError):
        while True:
            call(), time.sleep(pause)


@SIZES
@pytest.mark.parametrize("slower", ["actors", "learners"])
def test_the_rate_holds_whichever_side_is_faster(slower, width):
    buffer, pauses = limited(64, width, min_size=10), {slower: 0.002}
    add, sample = partial(buffer.add, np.ones(width, int)), partial(buffer.sample, 32)
    children = [Child(keep_calling, add, pauses.get("actors", 0)) for _ in range(2)]
    children += [Child(keep_calling, sample, pauses.get("learners", 0)) for _ in range(2)]

    def has_gone_far():
        # The counts are read one after another, so each bound takes the pair that cannot wrong it.
        earlier, later = buffer.stats(), buffer.stats()
        assert 8 * (earlier["added"] - 10) - later["sampled"] <= 64 + 8
        assert not earlier["sampled"] or 8 * (later["added"] - 10) - earlier["sampled"] >= -64 - 32
        return later["added"] > 300

    until(has_gone_far)
    buffer.close()
    for child in children:
        child.result()
    stats = buffer.stats()
    assert -64 - 32 <= 8 * (stats["added"] - 10) - stats["sampled"] <= 64 + 8
    assert stats["sample_wait_seconds" if slower == "actors" else "add_wait_seconds"] > 0


@pytest.mark.parametrize("tolerance", [0, None])
@pytest.mark.parametrize("window", [None, (-2, 40)])
def test_no_sizes_of_batch_deadlock(tolerance, window):
    for added, sampled in itertools.product([1, 7, 100], repeat=2):
        buffer, latest = limited(tolerance, min_size=3), [None]

        def add(buffer=buffer, latest=latest, added=added):
            keys = buffer.add_episode(np.ones((added, 1), int), after=latest[0], last=False)
            latest[0] = keys[-1]

        actor = in_thread(keep_calling, add)
        while buffer.stats()["added"] < 200:
            buffer.sample(sampled, window=window, complete=True, timeout=DEADLINE)
        buffer.close(), actor.result(DEADLINE)


def test_adds_pass_the_limit_just_until_a_waiting_sampler_can_draw():
    buffer = limited(0)
    key = buffer.add([1], after=buffer.add([0]))
    learner = Child(lambda: buffer.sample(1, window=(0, 4), complete=True).data.ravel().tolist())
    until_stat(buffer, "samples_pending", 1)
    learner.stop()
    for number in (2, 3, 4):
        key = buffer.add([number], after=key, timeout=0)
    assert calls_until_it_waits(partial(buffer.add, [5])) == 0
    learner.resume()
    assert learner.result() == [0, 1, 2, 3, 4]


def test_a_dead_sampler_lifts_no_limit():
    buffer = limited(0)
    buffer.add_many([[0], [0]], 0)
    learner = Child(buffer.sample, 1)
    until_stat(buffer, "samples_pending", 1)
    buffer.add([0], 0, timeout=0)
    learner.kill()
    assert calls_until_it_waits(partial(buffer.add, [0], 0)) == 0
    assert buffer.stats()["samples_pending"] == 0


def test_an_update_ends_the_wait_for_a_step_to_draw():
    buffer = ReplayBuffer(4, int)
    key = buffer.add(7, 0)
    samples = [started(partial(buffer.sample, 1)) for _ in range(3)]
    buffer.update_priorities(key, 1)
    assert [sample.result(DEADLINE).data.tolist() for sample in samples] == [[7]] * 3


def test_closing_ends_adds_and_only_the_samples_that_would_wait():
    buffer = limited(0)
    buffer.add_many([[0], [0]])
    adds = [started(partial(buffer.add, [1])) for _ in range(3)]
    buffer.close(), buffer.close()
    assert {type(add.exception(DEADLINE)) for add in adds} == {CancelledError}
    with pytest.raises(OutOfRangeError, match="complete window"):
        buffer.sample(1, window=(0, 1), complete=True)
    assert buffer.update_priorities(buffer.sample(9).keys, 2) == 9
    with pytest.raises(OutOfRangeError, match="more to be added"):
        buffer.sample(1)
    assert (buffer.is_closed(), buffer.size()) == (True, 2)

    empty = limited()
    samples = [started(partial(empty.sample, 1)) for _ in range(3)]
    empty.close()
    assert {type(sample.exception(DEADLINE)) for sample in samples} == {OutOfRangeError}


@pytest.mark.parametrize("side", ["actors", "learners", "idle"])
def test_top_names_the_side_that_the_other_waits_for(side):
    buffer = limited(0, min_size=2, shared_name="it")
    buffer.add_many(np.ones((3 if side == "learners" else 1, 1), int))
    if side != "idle":
        started(partial(buffer.sample, 1) if side == "actors" else partial(buffer.add, [1]))
    (line,) = json.loads(command("top", "-d", "0.3", "-n", "1", "--json"))
    assert (line["bottleneck"], line["in_per_second"]) == (side, 0)
    assert f"{buffer.size()}/100" in command("ls")


@pytest.mark.parametrize(
    ("priorities", "window", "ends", "wanted"),
    [
        ([1, 1, 1, 1], (-2, 3), False, 0),
        ([0, 0, 1, 1, 1], (-1, 2), False, 2),
        ([0, 1, 0], (0, 9), True, 1),
        ([0, 0, 1], (-9, 0), False, 2),
    ],
)
def test_the_limit_returns_with_the_step_that_completes_a_window(priorities, window, ends, wanted):
    buffer = limited(0)
    key = buffer.add_episode([[0], [0]], priorities[:2], last=False)[-1]
    learner = Child(lambda: buffer.sample(1, window=window, complete=True).keys.tolist())
    until_stat(buffer, "samples_pending", 1)
    learner.stop()
    for number, priority in enumerate(priorities[2:], 3):
        key = buffer.add(
            [0], priority, after=key, last=ends and number == len(priorities), timeout=0
        )
    assert calls_until_it_waits(partial(buffer.add, [0])) == 0
    learner.resume()
    assert learner.result() == [wanted]


def test_waiting_for_a_long_window_does_not_lock_the_buffer_for_hours():
    """Neither the sampler's looks nor the adds may follow every step's window in turn."""
    length = 100_000
    buffer = ReplayBuffer(2 * length, int)
    key = buffer.add_episode(np.arange(length), last=False)[-1]
    learner = Child(lambda: buffer.sample(1, window=(0, length + 99), complete=True).keys.tolist())
    until_stat(buffer, "samples_pending", 1)
    Child(lambda: buffer.add_episode(np.arange(100), after=key, last=False).size).result()
    assert learner.result() == [0]


def test_an_empty_batch_never_waits_but_learns_of_closing():
    buffer, nothing = limited(0), np.empty((0, 1), int)
    buffer.add_many([[0], [0]])
    for add in (buffer.add_many, buffer.add_episode):
        assert add(nothing, timeout=0).size == 0
    buffer.close()
    for add in (buffer.add_many, buffer.add_episode):
        with pytest.raises(CancelledError):
            add(nothing)
    assert buffer.size() == 2
