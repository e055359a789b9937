"""Steps are drawn as often as the formulas say, with the weights that they give."""

import math

import numpy as np
import pytest

from shmres import DeadlineExceededError, ReplayBuffer

PRIORITIES = np.array([0.5, 0, 3, 1, 0.01, 8, 0, 2, 1, 0.2, 5])


def counted(capacity, **options):
    """A buffer whose steps are their keys, with PRIORITIES for the last that were added."""
    buffer = ReplayBuffer(capacity, int, seed=1, **options)
    first = capacity + capacity // 2 - 5
    for key in range(first):
        buffer.add(key, 0)
    return buffer, buffer.add_many(first + np.arange(len(PRIORITIES)), PRIORITIES)


def assert_frequencies(drawn, probabilities):
    counts, expected = np.bincount(drawn, minlength=len(probabilities)), probabilities * len(drawn)
    assert np.all(np.abs(counts - expected) <= 4.5 * np.sqrt(expected * (1 - probabilities)))


@pytest.mark.parametrize("capacity", [63, 64, 5000])
@pytest.mark.parametrize(("alpha", "beta"), [(0, 0.4), (0.6, 0.4), (1, 1), (2, 0)])
def test_frequencies_probabilities_and_weights_follow_the_formulas(capacity, alpha, beta):
    buffer, keys = counted(capacity, alpha=alpha)
    masses = np.where(PRIORITIES > 0, PRIORITIES**alpha, 0)
    probabilities = masses / masses.sum()
    samples = [buffer.sample(capacity, beta=beta) for _ in range(40_000 // capacity)]
    assert_frequencies(np.concatenate([one.keys for one in samples]) - keys[0], probabilities)
    sample = samples[0]
    expected = probabilities[sample.keys - keys[0]]
    least = probabilities[probabilities > 0].min()
    assert np.array_equal(sample.data, sample.keys)
    np.testing.assert_allclose(sample.probabilities, expected, rtol=1e-14)
    np.testing.assert_allclose(sample.weights, (expected / least) ** -beta, rtol=1e-6)
    assert (sample.keys.dtype, sample.weights.dtype, sample.mask) == (np.int64, np.float32, None)


@pytest.mark.parametrize(("alpha", "beta"), [(0.6, 0.4), (1, 1)])
def test_frequencies_and_weights_agree_with_cpprb(alpha, beta):
    cpprb = pytest.importorskip("cpprb")
    size, chance = 256, np.random.default_rng(0)
    ours = ReplayBuffer(size, int, alpha=alpha, seed=1)
    theirs = cpprb.PrioritizedReplayBuffer(size, {"key": {"dtype": int}}, alpha=alpha, eps=0)
    for key in range(size + 40):
        priority = None if key % 7 == 0 else chance.uniform(5, key + 6)
        ours.add(key, priority), theirs.add(key=key, priorities=priority)
    keys, priorities = np.arange(40, size + 40, 3), chance.uniform(20, 100, 86)
    ours.update_priorities(keys, priorities), theirs.update_priorities(keys % size, priorities)

    weights, probabilities = np.zeros((2, size + 40))
    for _ in range(400):
        sample = ours.sample(size, beta=beta)
        weights[sample.keys], probabilities[sample.keys] = sample.weights, sample.probabilities
    batch = theirs.sample(200_000, beta=beta)
    drawn = batch["key"].ravel()
    assert probabilities.sum() == pytest.approx(1)
    np.testing.assert_allclose(batch["weights"], weights[drawn], rtol=1e-5)
    assert_frequencies(drawn, probabilities)


def test_no_priority_means_the_largest_so_far():
    buffer = ReplayBuffer(2, int, alpha=1)
    buffer.add(0, 0.25), buffer.add(1)
    assert buffer.stats()["total_priority"] == 1.25
    buffer.add(2, 3), buffer.add(3)
    assert buffer.stats()["total_priority"] == 6
    buffer.update_priorities([2, 3], [5, 0]), buffer.add_many([4, 5])
    assert buffer.stats()["total_priority"] == 10
    buffer.update_priorities(0, 100), buffer.add_episode([6])  # Step 0 has gone.
    assert (buffer.stats()["total_priority"], buffer.stats()["max_priority"]) == (10, 5)


def test_an_update_skips_what_has_gone_and_keeps_the_last_of_a_repeat():
    buffer = ReplayBuffer(4, int, alpha=1)
    assert [buffer.add(key) for key in range(6)] == list(range(6))
    assert buffer.update_priorities([0, 1, 2, 3, 3, 4, 5], [9, 9, 0, 7, 0, 0, 2]) == 5
    sample = buffer.sample(4)
    assert (sample.keys.tolist(), sample.probabilities.tolist()) == ([5] * 4, [1] * 4)
    assert buffer.update_priorities([], []) == 0
    assert buffer.update_priorities(np.array([[4], [5]]), 0) == 2
    with pytest.raises(DeadlineExceededError, match="priority above 0"):
        buffer.sample(1, timeout=0)


def test_the_least_priority_is_still_above_zero():
    buffer = ReplayBuffer(2, int, alpha=4)
    buffer.add_many([0, 1], [0, 5e-324])
    assert buffer.sample(2).keys.tolist() == [1, 1]


@pytest.mark.parametrize("updates", [300_000, pytest.param(10**8, marks=pytest.mark.slow)])
def test_sums_do_not_drift_and_zero_is_never_drawn(updates):
    size, chance = 50_000, np.random.default_rng(0)
    buffer, model = ReplayBuffer(size, bool, alpha=1), np.ones(size)
    buffer.add_many(np.zeros(size, bool))
    for turn in range(updates // 1000):
        keys = (turn * 7919 + np.arange(0, 47_000, 47)) % size
        model[keys] = 10 ** chance.uniform(-6, 6, 1000) * (chance.random(1000) < 0.7)
        assert buffer.update_priorities(keys, model[keys]) == 1000
        if turn % 50 == 0:
            assert model[buffer.sample(1000).keys].all()
    assert buffer.stats()["total_priority"] == pytest.approx(math.fsum(model), rel=1e-14)
    # Any error that the large ones had left behind would swamp the smallest.
    large = np.flatnonzero(model > 2e-6)
    model[large] = 0
    buffer.update_priorities(large, 0)
    assert buffer.stats()["total_priority"] == pytest.approx(math.fsum(model), rel=1e-14, abs=0)
    assert model[buffer.sample(size).keys].all()
    buffer._core.check()


def test_a_seed_fixes_the_draws_whatever_waits_in_vain():
    def draws(seed, is_impatient=False):
        buffer = ReplayBuffer(200, int, seed=seed)
        buffer.add_many(range(100))
        if is_impatient:
            with pytest.raises(DeadlineExceededError):
                buffer.sample(5, window=(0, 1), complete=True, timeout=0)
        return [buffer.sample(20).keys.tolist() for _ in range(2)]

    first, second = draws(1)
    assert first != second
    assert draws(1, is_impatient=True) == [first, second] != draws(2)
    assert draws(None) != draws(None)
