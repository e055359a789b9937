"""Bad input is refused with its name and value, and nothing of that call is done."""

import re

import numpy as np
import pytest

import shmres
from shmres import InvalidArgumentError, ReplayBuffer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "capacity must be at least 1, not 0"),
        ({"capacity": None}, "capacity must be an integer, not None"),
        ({"capacity": 2**31}, "capacity must be at most 2,147,483,647"),
        ({"capacity": 2**30, "shapes": (2**30,)}, "above the limit"),
        ({"dtypes": None}, "dtypes cannot be None"),
        ({"dtypes": {"note": str}}, "which str values lack"),
        ({"shapes": (None, 3)}, "must be fixed and of rank 62 at most, not (None, 3)"),
        ({"shapes": (1,) * 63}, "rank 62 at most"),
        ({"alpha": -1}, "alpha must be a finite number from 0 up, not -1"),
        ({"alpha": "0.6"}, "alpha must be a finite number from 0 up, not '0.6'"),
        ({"min_size": 0}, "min_size must be at least 1, not 0"),
        ({"min_size": 9}, "min_size=9 is above the capacity of 8, so no sample could ever go"),
        ({"samples_per_insert": 0}, "samples_per_insert must be above 0"),
        ({"samples_per_insert": 1, "tolerance": float("nan")}, "tolerance must be a finite"),
        ({"tolerance": 5}, "tolerance=5 needs samples_per_insert="),
        ({"seed": 1.5}, "seed must be an integer, not 1.5"),
    ],
)
def test_a_bad_declaration(options, message):
    with pytest.raises(InvalidArgumentError, match=re.escape(message)):
        ReplayBuffer(**{"capacity": 8, "dtypes": int} | options)
    assert shmres.list_resources() == []


def test_a_buffer_beyond_shared_memory_is_refused_at_once():
    with pytest.raises(shmres.ResourceExhaustedError, match="out of shared memory"):
        ReplayBuffer(2**24, "u1", (2**22,))


def test_no_seed_attaches_to_any():
    _held = ReplayBuffer(8, int, seed=3, shared_name="it")
    assert not ReplayBuffer(8, int, shared_name="it").created
    with pytest.raises(InvalidArgumentError, match=r"seed=3 \(not 4\)"):
        ReplayBuffer(8, int, seed=4, shared_name="it")


def refusals(width):
    """For a buffer in which step 0 is continued by 1, which is the last, and 2 is still open."""
    one, two = {"obs": np.ones(width)}, {"obs": np.ones((2, width))}
    none = {"obs": np.ones((0, width))}
    for call, arguments, options, message in [
        ("add", [{"obs": [1.0]}], {}, f"shape ({width},), got shape (1,)"),
        ("add", [{"obs": [1.0]}], {}, "component 'obs'"),
        ("add", [{}], {}, "a dict with keys ['obs']"),
        ("add", [one, -1], {}, "priority must be a finite number from 0 up, not -1.0"),
        ("add", [one, np.inf], {}, "not inf"),
        ("add", [one, 1e200], {}, "to the power of alpha=2, not 1e+200"),
        ("add", [one, "high"], {}, "bad value for priority: expected float64, got str"),
        ("add", [one, [1, 2]], {}, "priority must be one value, not an array of shape (2,)"),
        ("add", [one, 50], {"after": 3}, "after has the key 3, which was never issued"),
        ("add", [one], {"after": -2}, "after has the key -2, which was never issued"),
        ("add", [one], {"after": 2**63}, "bad value for after"),
        ("add", [one], {"after": 1.5}, "bad value for after: the value 1.5"),
        ("add", [one], {"after": False}, "after must be integers, not the bool False"),
        ("add", [one], {"after": 0}, "key 0, whose step is already continued"),
        ("add", [one], {"after": np.int32(1)}, "key 1, whose step ended its episode"),
        ("add", [one], {"last": 2}, "bad value for last: the value 2"),
        ("add_many", [two, [50, np.nan]], {}, "priorities[1] must be a finite number"),
        ("add_many", [two, [1, 2, 3]], {}, "priorities must be one value or have shape (2,)"),
        ("add_many", [two, 50], {"after": [2, 3]}, "key 3, which was never issued"),
        ("add_many", [two], {"after": [None, 1]}, "key 1, whose step ended its episode"),
        ("add_many", [two], {"after": 2}, "the key 2 for several rows"),
        ("add_many", [two], {"last": [True]}, "last must be one value or have shape (2,)"),
        ("add_many", [{"obs": np.ones((5, width))}], {}, "5 is larger than the capacity of 4"),
        ("add_episode", [{"obs": np.ones((5, width))}], {}, "larger than the capacity"),
        ("add_episode", [two], {"after": [2, 2]}, "after must be one value"),
        ("add_episode", [two], {"after": 0}, "already continued"),
        ("add_episode", [none], {"after": 3, "last": False}, "key 3, which was never issued"),
        ("add_episode", [none], {"after": 2}, "no row to end the episode of step 2"),
        ("add_many", [two], {"after": [False, False]}, "after must be integers, not the bool"),
        ("sample", [1], {"complete": "no"}, "bad value for complete: expected bool, got str"),
        ("sample", [1], {"complete": np.ones(2, bool)}, "complete must be one value"),
        ("sample", [5], {}, "a batch of 5 is larger than the capacity of 4"),
        ("sample", [0], {}, "n must be at least 1, not 0"),
        ("sample", [1], {"beta": -1}, "beta must be a finite number from 0 up, not -1"),
        ("sample", [1], {"window": (1, 0)}, "window must be two integers in order"),
        ("sample", [1], {"window": range(-3, 1, 3)}, "not range(-3, 1, 3)"),
        ("sample", [1], {"window": 4}, "not 4"),
        ("sample", [1], {"window": (0, 2**40)}, "each within 1,048,576 of 0"),
        ("sample", [1], {"window": {"obs": (0, 0.5)}}, "window['obs'] must be"),
        ("sample", [1], {"window": {"act": (0, 1)}}, "field 'act', but the fields are ['obs']"),
        ("sample", [3], {"out": two}, "out has 2 rows, too few for a batch of 3"),
        ("sample", [2], {"out": two, "window": (0, 2)}, f"with shape (None, 3, {width})"),
        ("update_priorities", [[0, 3], 50], {}, "keys has the key 3, which was never issued"),
        ("update_priorities", [[0, -1], 50], {}, "keys has the key -1"),
        ("update_priorities", [[0, 1], [50, -2]], {}, "priorities[1] must be"),
        ("update_priorities", [[0, 1], [[5], [5]]], {}, "have shape (2,), not (2, 1)"),
        ("update_priorities", [[0, 1], None], {}, "bad value for priorities"),
        ("update_priorities", [[0.5], [1]], {}, "bad value for keys: the value 0.5"),
        ("update_priorities", [[True, False], 1], {}, "keys must be integers, not the bool"),
        ("update_priorities", [np.ones(2, bool), 1], {}, "keys must be integers, not the bool"),
    ]:
        yield call, arguments, options, re.escape(message)


@pytest.mark.parametrize("width", [2, 1100], ids=["small", "large"])
def test_a_bad_call_changes_nothing(width):
    buffer = ReplayBuffer(4, {"obs": float}, [(width,)], alpha=2)
    buffer.add_episode({"obs": np.ones((2, width))}), buffer.add({"obs": np.ones(width)})
    before = buffer.stats()
    for call, arguments, options, message in refusals(width):
        with pytest.raises(InvalidArgumentError, match=message):
            getattr(buffer, call)(*arguments, **options)
        assert buffer.stats() == before
    assert buffer.add({"obs": np.ones(width)}, after=2) == 3
    buffer._core.check()


def test_what_environments_and_networks_give_is_taken():
    buffer = ReplayBuffer(8, {"act": "u1", "reward": "f4", "done": bool}, alpha=1)
    step = {"act": np.int64(3), "reward": 1, "done": True}
    key = buffer.add(step, np.float32(0), after=-1, last=np.False_)
    buffer.add(step | {"done": False}, np.array(2), after=np.int64(key), last=1)
    assert buffer.add_many({name: [] for name in step}).tolist() == []
    assert (
        buffer.update_priorities(np.arange(4, dtype="i4")[:2], np.float32([0, 9, 2, 9])[::2]) == 2
    )
    data = buffer.sample(1, window=[-1, np.int8(0)], complete=True).data
    assert (data["act"].tolist(), data["done"].tolist()) == ([[3, 3]], [[True, False]])
    assert (len(buffer), buffer.capacity, bool(ReplayBuffer(1, int))) == (2, 8, True)
