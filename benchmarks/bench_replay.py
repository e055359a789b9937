"""What do adding to a prioritized replay buffer and sampling it cost? Rates are calls a second."""

import ctypes
import itertools
import multiprocessing
import os
from functools import partial
from pathlib import Path

import numpy as np
from harness import Comparison, Suite, isolated, main, rate, with_tuned_malloc

import shmres

CAPACITY, FRAMES = 10**6, 5000
ALPHA, BETA, BATCH = 0.6, 0.4, 256
SHAPES = {"obs": (17,), "action": (6,), "reward": (), "next_obs": (17,), "done": ()}
FRAME, STACK, EPISODE = (84, 84), 4, 500
FORK = multiprocessing.get_context("fork")


def steps(*leading):
    return {name: np.ones((*leading, *shape), np.float32) for name, shape in SHAPES.items()}


# Each contender has `add`, `add_many` and `learn`, which samples a batch and sets its priorities.


class Shmres:
    def __init__(self, capacity):
        self.buffer = shmres.ReplayBuffer(
            capacity, dict.fromkeys(SHAPES, "float32"), SHAPES, alpha=ALPHA
        )
        self.add, self.add_many = self.buffer.add, self.buffer.add_many

    def learn(self, priorities):
        self.buffer.update_priorities(self.buffer.sample(BATCH, beta=BETA).keys, priorities)


class Cpprb:
    def __init__(self, capacity, kind="PrioritizedReplayBuffer"):
        import cpprb

        fields = {name: {"shape": shape or 1} for name, shape in SHAPES.items()}
        self.buffer = getattr(cpprb, kind)(capacity, fields, alpha=ALPHA)

    def add(self, step):
        self.buffer.add(**step)

    def add_many(self, rows, priorities):
        self.buffer.add(**rows, priorities=priorities)

    def learn(self, priorities):
        self.buffer.update_priorities(self.buffer.sample(BATCH, BETA)["indexes"], priorities)


def filled(contender, capacity):
    buffer, rows, chance = contender(capacity), steps(50_000), np.random.default_rng(0)
    for _ in range(capacity // 50_000):
        buffer.add_many(rows, chance.random(50_000) + 0.01)
    return buffer


def calls(function):
    def step():
        for _ in range(10):
            function()
        return 10

    return rate(step, seconds=0.5, warm_up=0.1)


def learning(buffer):
    errors = itertools.cycle(list(np.random.default_rng(0).random((64, BATCH), np.float32) + 0.01))
    return calls(lambda: buffer.learn(next(errors)))


def add(contender, capacity=CAPACITY):
    return calls(partial(filled(contender, capacity).add, steps()))


def learn(contender, capacity=CAPACITY):
    return learning(filled(contender, capacity))


def learn_beside_an_actor(contender, capacity=CAPACITY):
    buffer, step, has_started = filled(contender, capacity), steps(), FORK.Event()

    def keep_adding():
        has_started.set()
        while True:
            buffer.add(step)

    actor = FORK.Process(target=keep_adding)
    actor.start()
    try:
        has_started.wait()
        return learning(buffer)
    finally:
        actor.kill()
        actor.join()


def shmres_frames(capacity):
    """Returns a call that gives 32 stacks, and the stacks that follow them."""
    buffer = shmres.ReplayBuffer(capacity, "uint8", FRAME, alpha=ALPHA)
    episode = np.ones((EPISODE, *FRAME), np.uint8)
    for _ in range(capacity // EPISODE):
        buffer.add_episode(episode)

    def sample():
        frames = buffer.sample(32, beta=BETA, window=(1 - STACK, 1)).data
        return frames[:, :-1], frames[:, 1:]

    return sample


def cpprb_frames(capacity):
    import cpprb

    field = {"shape": (STACK, *FRAME), "dtype": np.uint8}
    buffer = cpprb.PrioritizedReplayBuffer(capacity, {"obs": field, "next": field}, alpha=ALPHA)
    stacks = np.ones((50, STACK, *FRAME), np.uint8)
    for _ in range(capacity // 50):
        buffer.add(obs=stacks, next=stacks)
    return partial(buffer.sample, 32, BETA)


def sample_frames(contender, capacity=FRAMES):
    return calls(contender(capacity))


def bytes_per_frame(contender):
    def resident():
        ctypes.CDLL(None).malloc_trim(0)  # The arrays that filled it are not the buffer's.
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    _imported, before = contender(EPISODE), resident()
    _held = contender(FRAMES)
    return (resident() - before) / FRAMES


def memory():
    ours, theirs = (isolated(partial(bytes_per_frame, f)) for f in (shmres_frames, cpprb_frames))
    return f"{ours:,.0f} bytes against cpprb's {theirs:,.0f}, or {theirs / ours:.1f} times less"


SHARED_CPPRB = partial(Cpprb, kind="MPPrioritizedReplayBuffer")
PEERS = {"cpprb": Cpprb, "cpprb, shared": SHARED_CPPRB}


def comparisons(scale):
    """Peers are measured at ten times the capacity too, so those are rows of their own."""
    capacity, frames = scale * CAPACITY, scale * FRAMES
    size = f"capacity {scale} M"

    def against_all(work, measure):
        peers = {name: [partial(measure, peer, capacity)] for name, peer in PEERS.items()}
        return Comparison(f"{work}, {size}", partial(measure, Shmres, capacity), peers)

    stacks = partial(sample_frames, cpprb_frames, frames)
    return [
        against_all("Add one step", add),
        against_all("Learn: sample 256, update", learn),
        Comparison(
            f"Learn beside an actor, {size}",
            partial(learn_beside_an_actor, Shmres, capacity),
            {
                "shmres, the learner alone": [partial(learn, Shmres, capacity)],
                "cpprb, shared": [partial(learn_beside_an_actor, SHARED_CPPRB, capacity)],
            },
        ),
        Comparison(
            f"Sample 32 pairs of stacks, {frames:,} frames",
            partial(sample_frames, shmres_frames, frames),
            {"cpprb, stored stacks": [partial(with_tuned_malloc, stacks)]},
        ),
    ]


SUITE = Suite(
    "replay",
    [*comparisons(1), *comparisons(10)],
    ["cpprb"],
    {"Memory for each frame": memory},
)

if __name__ == "__main__":
    main(SUITE)
