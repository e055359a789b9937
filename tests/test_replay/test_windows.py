"""Windows, masks and `complete=True` equal those of a plain model."""

import random
from collections import Counter

import numpy as np
import pytest

from shmres import DeadlineExceededError, FailedPreconditionError, ReplayBuffer
from test_replay.test_priorities import assert_frequencies


class Model:
    """Episodes are lists of keys, which end with None once they are over."""

    def __init__(self, capacity):
        self.capacity, self.episodes, self.priorities = capacity, [], []

    def add(self, priority, after, last):
        episode = [] if after is None else self.episodes[after]
        episode += [key := len(self.episodes), *[None] * last]
        self.episodes.append(episode), self.priorities.append(priority)
        return key

    def stored(self):
        return range(len(self.episodes))[-self.capacity :]

    def window(self, key, first, last):
        """The keys, and which are real."""
        steps = [step for step in self.episodes[key] if step in self.stored()]
        places = [steps.index(key) + offset for offset in range(first, last + 1)]
        nearest = [min(max(place, 0), len(steps) - 1) for place in places]
        return [steps[n] for n in nearest], [a == b for a, b in zip(places, nearest, strict=True)]

    def is_complete(self, key, first, last):
        episode = self.episodes[key]
        place = episode.index(key)
        return episode[max(place + min(first, 0), 0)] in self.stored() and (
            episode[-1] is None or place + last < len(episode)
        )


class Trial:
    """Actors take turns at random. Each field of a step is made from its key."""

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        capacity, self.width = chance.choice([1, 2, 7, 8, 30, 100]), chance.choice([1, 3, 1100])
        self.buffer = ReplayBuffer(
            capacity, {"wide": int, "half": "f4"}, [(self.width,), ()], alpha=1, seed=seed
        )
        self.buffer._links_were_checked = True  # A tiny one may have none, by chance.
        self.model, self.latest = Model(capacity), [None] * 3

    def steps(self, keys):
        keys = np.asarray(keys)
        return {"wide": keys[..., None] + np.arange(self.width), "half": keys / 2}

    def act(self):
        chance, model = self.chance, self.model
        call = chance.choice(["add", "add", "add_many", "add_episode"])
        count = 1 if call == "add" else chance.randint(1, min(model.capacity, 3))
        actors = chance.sample(range(3), count)
        if call == "add_episode":
            actors = actors[:1] * count
        priorities = [chance.choice([0, 1, 2, 5]) for _ in actors]
        last = [chance.random() < 0.15 for _ in actors]
        if call == "add_episode":
            last[:-1] = [False] * (count - 1)
        keys, after = [], []
        for actor, priority, is_last in zip(actors, priorities, last, strict=True):
            after.append(self.latest[actor])
            keys.append(model.add(priority, self.latest[actor], is_last))
            # An actor that dies leaves its episode unfinished.
            dies = call != "add_episode" and chance.random() < 0.05
            self.latest[actor] = None if is_last or dies else keys[-1]
        if call == "add":
            got = [self.buffer.add(self.steps(keys[0]), *priorities, after=after[0], last=last[0])]
        elif call == "add_many":
            got = self.buffer.add_many(self.steps(keys), priorities, after=after, last=last)
        else:
            got = self.buffer.add_episode(
                self.steps(keys), priorities, after=after[0], last=last[-1]
            )
        assert (list(got), self.buffer.size()) == (keys, len(model.stored()))

    def sample(self, seen):
        chance, model = self.chance, self.model
        pairs = [tuple(sorted(chance.choices(range(-4, 5), k=2))) for _ in range(2)]
        window = chance.choice([pairs[0], {"half": pairs[0]}, {"half": pairs[0], "wide": pairs[1]}])
        by_field = window if isinstance(window, dict) else dict.fromkeys(["wide", "half"], window)
        complete = chance.random() < 0.5
        allowed = [
            key
            for key in model.stored()
            if model.priorities[key]
            and not (complete and not all(model.is_complete(key, *w) for w in by_field.values()))
        ]
        options = {"window": window, "complete": complete, "timeout": 0}
        if not allowed:
            with pytest.raises(DeadlineExceededError):
                self.buffer.sample(1, **options)
            seen["waited", complete] += 1
            return
        sample = self.buffer.sample(min(model.capacity, 6), **options)
        total = sum(model.priorities[key] for key in model.stored())
        for row, key in enumerate(sample.keys.tolist()):
            assert key in allowed
            assert sample.probabilities[row] == model.priorities[key] / total
            for field, data in sample.data.items():
                keys = key
                if field in by_field:
                    keys, real = model.window(key, *by_field[field])
                    mask = sample.mask[field] if window is by_field else sample.mask
                    assert mask[row].tolist() == real
                    seen[all(real), complete] += 1
                assert np.array_equal(data[row], self.steps(keys)[field])
        if len(allowed) <= 3 and model.capacity > 6:
            drawn = [self.buffer.sample(7, **options).keys for _ in range(25)]
            assert set(np.concatenate(drawn)) == set(allowed)


def test_windows_masks_and_completeness_equal_the_model():
    seen = Counter()
    for seed in range(24):
        trial = Trial(seed)
        for _ in range(120):
            trial.act(), trial.sample(seen)
        trial.buffer._core.check()
    assert len(seen) == 6
    assert min(seen.values()) > 20


@pytest.mark.parametrize("unfinished", [0.01, 1e9], ids=["rare", "nearly all that is drawn"])
def test_complete_steps_keep_their_proportions(unfinished):
    buffer = ReplayBuffer(2000, int, alpha=1, seed=0)
    buffer.add_episode(range(5), [1, 0, 2, 5, unfinished], last=False)
    buffer.add_many(range(1990), 0)
    drawn = [buffer.sample(2000, window=(0, 1), complete=True).keys for _ in range(10)]
    assert_frequencies(np.concatenate(drawn), np.array([1, 0, 2, 5, 0]) / 8)


def test_fields_without_names_have_windows_by_number():
    buffer = ReplayBuffer(4, [int, float], [(), (2,)])
    buffer.add_episode(([1, 2], [[1, 1], [2, 2]]), [1, 0])
    (numbers, pairs), *_, mask = buffer.sample(1, window={1: (1, 2)})
    assert (numbers.tolist(), pairs.tolist()) == ([1], [[[2, 2], [2, 2]]])
    assert {field: real.tolist() for field, real in mask.items()} == {1: [[True, False]]}


def test_a_window_may_change_between_samples():
    buffer, window = ReplayBuffer(4, {"a": int}), {"a": [0, 0]}
    buffer.add_episode({"a": [1, 2, 3]}, [1, 0, 0])
    for last in range(3):
        window["a"][1] = last
        assert buffer.sample(1, window=window).data["a"].tolist() == [[1, 2, 3][: last + 1]]


def test_a_sample_goes_into_the_arrays_given():
    buffer = ReplayBuffer(4, {"a": int, "b": "f4", "c": bool})
    buffer.add_episode({"a": [1, 2], "b": [3, 4], "c": [True, False]}, [1, 0])
    out = {"a": np.zeros((3, 2), int), "b": np.zeros(2, "f4"), "c": None}
    data = buffer.sample(2, window={"a": (0, 1)}, out=out).data
    assert (data["a"].base is out["a"], data["b"] is out["b"]) == (True, True)
    assert (out["a"].tolist(), out["b"].tolist()) == ([[1, 2], [1, 2], [0, 0]], [3, 3])
    assert data["c"].tolist() == [True, True]


@pytest.mark.parametrize("capacity", [8, 50_000])
def test_windows_over_steps_that_were_never_linked_are_refused(capacity):
    enough = min(capacity, 10_000)
    unlinked, linked = ReplayBuffer(capacity, int), ReplayBuffer(capacity, int)
    for buffer in (unlinked, linked):
        buffer.add_many(np.arange(enough - 1))  # as from that many environments
        buffer.sample(1, window=(-3, 0))
    unlinked.add(0), linked.add(0, after=0)
    unlinked.sample(1), unlinked.sample(1, window=(0, 0))
    with pytest.raises(FailedPreconditionError, match=f"none of the {enough:,} stored .* after="):
        unlinked.sample(1, window=(-3, 0))
    unlinked.add(0, after=enough - 1)
    single_steps = ReplayBuffer(capacity, int)
    single_steps.add_many(np.arange(enough), last=True), single_steps.sample(1, window=(-3, 0))
    unlinked.sample(1, window=(-3, 0)), linked.sample(1, window=(-3, 0))


@pytest.mark.parametrize("size", [1023, 1024, 1087, 84 * 84, 32768, 32769])
def test_frames_are_whole_on_either_side_of_the_sizes_that_are_copied_by_the_line(size):
    frames = np.random.default_rng(size).integers(0, 256, (6, size), np.uint8)
    frames[:, 0] = range(6)
    buffer = ReplayBuffer(20, "uint8", (size,))
    buffer.add_episode(frames)
    stacks = buffer.sample(20, window=(-2, 1)).data
    steps = np.clip(stacks[:, 2, :1].astype(int) + np.arange(-2, 2), 0, 5)
    assert np.array_equal(stacks, frames[steps])
