"""What the standard library has no counterpart for, or leaves to chance."""

import itertools
import json
import os
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from support import DEADLINE, Child, in_thread, segment_path, stuck, until_stat

import shmres
from shmres import Barrier, Counter, Event, InvalidArgumentError, Lock, Semaphore
from shmres.cli import main


def test_every_add_gets_a_value_of_its_own():
    counter = Counter(-1000)
    children = [Child(lambda: [counter.add() for _ in range(5000)]) for _ in range(3)]
    assert counter.wait_for(14_000, DEADLINE) == 14_000
    values = [value for child in children for value in child.result()]
    assert sorted(values) == list(range(-999, 14_001))


def test_a_counter_wakes_those_whose_value_has_come():
    counter = Counter(-5)
    near, far = in_thread(counter.wait_for, -2), in_thread(counter.wait_for, 9)
    until_stat(counter, "waits_pending", 2)
    assert (counter.add(np.int8(4)), near.result(DEADLINE), far.done()) == (-1, -1, False)
    counter.set(10)
    assert far.result(DEADLINE) == 10


def test_an_attacher_does_not_restart_a_counter():
    counter = Counter(5, shared_name="it")
    assert (Counter(9, shared_name="it").add(), counter.value) == (6, 6)


@pytest.mark.parametrize(("start", "n"), [(2**63 - 1, 1), (-(2**63), -1), (0, 2**63), (0, 1.5)])
def test_a_counter_refuses_what_it_cannot_hold(start, n):
    counter = Counter(start)
    with pytest.raises(InvalidArgumentError, match="Counter"):
        counter.add(n)
    assert counter.value == start


@pytest.mark.parametrize(
    ("cls", "arguments", "message"),
    [
        (Semaphore, [-1], "value must be at least 0"),
        (Barrier, [0], "parties must be at least 1"),
        (Barrier, [2001], "parties must be at most 2,000"),
        (Barrier, [2, 5.0], "action must be"),
        (Counter, ["1"], "value must be an integer"),
    ],
)
def test_bad_arguments_are_refused(cls, arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        cls(*arguments)


def test_a_waiter_sees_an_event_that_is_cleared_at_once():
    event = Event()
    waiter = Child(event.wait)
    until_stat(event, "waits_pending", 1)
    waiter.stop()
    event.set(), event.clear()
    waiter.resume()
    assert waiter.result()


def test_nobody_is_late_while_the_action_runs_and_newcomers_wait_for_the_next_round():
    def act():
        if not late:
            late.append(in_thread(barrier.wait, DEADLINE))
            until_stat(barrier, "waits_pending", 3)
            assert not Event().wait(patience + 0.06)
            assert barrier.n_waiting == 2

    for patience in (0.05 * 2**n for n in itertools.count()):  # until the second comes in time
        barrier, late = Barrier(2, act), []
        first = in_thread(barrier.wait, patience)
        while not (barrier.n_waiting or first.done()):
            os.sched_yield()
        try:
            index = barrier.wait()
            break
        except RuntimeError:
            assert not late
    assert (first.result(DEADLINE), index, late[0].done()) == (0, 1, False)
    assert {barrier.wait(), late[0].result(DEADLINE)} == {0, 1}


@pytest.mark.parametrize("cls", [Lock, Semaphore])
def test_no_bytecode_runs_between_a_block_and_its_permit(cls):
    """Ctrl-C could strike there, and leave the permit taken."""
    resource, calls = cls(), []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    with resource:
        pass
    sys.setprofile(None)
    assert calls == []


def test_a_repr_shows_the_state_while_there_is_one():
    resources = Lock(), Semaphore(2), Event(shared_name="it"), Barrier(3), Counter(4)
    states = [repr(resource).partition(": ")[2] for resource in resources]
    assert states == ["free>", "2 free>", "unset>", "0 of 3>", "4>"]
    event = resources[2]
    event.set()
    assert repr(event).endswith("': set>")
    event.detach()
    assert repr(event) == f"<Event 'it' in container {event.container!r}>"


def test_the_command_line_names_who_holds_and_who_waits():
    lock, barrier = Lock(shared_name="lock"), Barrier(2, shared_name="barrier")
    first = Child(barrier.wait)
    holder = stuck(lambda stay: (lock.acquire(), barrier.wait(), stay()))
    first.result()
    waiters = Child(barrier.wait), Child(lock.acquire)
    until_stat(lock, "waits_pending", 1), until_stat(barrier, "waits_pending", 1)
    top = json.loads(CliRunner().invoke(main, ["top", "--json", "-n1", "-d0.1"]).stdout)
    assert [row["detail"] for row in top] == [
        f"not yet reached by pid {holder.pid}; awaited by pid {waiters[0].pid}",
        f"held by pid {holder.pid}; awaited by pid {waiters[1].pid}",
    ]
    listing = CliRunner().invoke(main, ["ls"], env={"COLUMNS": "200"}).stdout
    assert f"pid {holder.pid}, 1 waiting" in listing
    assert "1 of 2" in listing


@pytest.mark.parametrize("offset", [4096 + 32, 4096 + 128, 4096 + 152, 4096 + 160, "cut"])
def test_a_damaged_segment_is_data_loss(offset):
    Barrier(2, shared_name="it", persist=True).detach()
    if os.sysconf("SC_PAGE_SIZE") != 4096:
        pytest.skip("the offsets are for pages of 4 KB")
    with open(segment_path("it"), "r+b") as file:
        file.truncate(8192) if offset == "cut" else os.pwrite(file.fileno(), b"\xff" * 4, offset)
    with pytest.raises(shmres.DataLossError, match="'it'"):
        shmres.attach("it")


def test_assigning_the_value_names_the_way_to_change_it():
    counter = Counter(4)
    with pytest.raises(AttributeError, match=r"call add\(n\), or set\(5\)"):
        counter.value += 1
    assert counter.value == 4
