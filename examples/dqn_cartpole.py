"""DQN on CartPole: actor processes fill a replay buffer, and a learner publishes its weights.

Kill an actor, and another takes its place. Stop the program, and it resumes from --checkpoint.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import sys
import time
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The network is too small to gain from more.

import gymnasium
import numpy as np
from tqdm import tqdm

import shmres

LAYERS = [4, 64, 64, 2]
SCALE = np.float32([1, 1, 10, 1])  # brings the pole's angle to the size of the other inputs
BATCH, STEPS_AHEAD, DISCOUNT, LEARNING_RATE = 64, 3, 0.99, 1e-3
TARGET_LAG, PUBLISH_EVERY, SAVE_EVERY = 100, 10, 1000  # updates
RECENT = 20  # episodes in the mean return
STEP = {"obs": "float32", "action": "int64", "reward": "float32", "fell": bool}


def new_network(chance):
    network = {}
    for n, (inputs, outputs) in enumerate(itertools.pairwise(LAYERS)):
        network[f"w{n}"] = chance.normal(0, inputs**-0.5, (inputs, outputs)).astype("float32")
        network[f"b{n}"] = np.zeros(outputs, "float32")
    return network


def forward(network, obs):
    """Each layer's output. The last holds the value of each action."""
    layers = [obs * SCALE]
    for n in range(len(LAYERS) - 1):
        output = layers[-1] @ network[f"w{n}"] + network[f"b{n}"]
        layers.append(output if n == len(LAYERS) - 2 else np.maximum(output, 0))
    return layers


def backward(network, layers, slope):
    gradients = {}
    for n in reversed(range(len(LAYERS) - 1)):
        gradients |= {f"w{n}": layers[n].T @ slope, f"b{n}": slope.sum(0)}
        slope = slope @ network[f"w{n}"].T * (layers[n] > 0)
    return gradients


def act(buffer, weights, returns, seed):
    env, chance = gymnasium.make("CartPole-v1"), np.random.default_rng(seed)
    with contextlib.suppress(shmres.CancelledError, KeyboardInterrupt):
        while multiprocessing.parent_process().is_alive():
            with contextlib.suppress(shmres.DeadlineExceededError):  # Has the learner died?
                returns.enqueue(play(env, chance, buffer, weights))


def play(env, chance, buffer, weights):
    obs, _ = env.reset(seed=int(chance.integers(2**31)))
    key, length, fell, is_cut_off = None, 0, False, False
    while not (fell or is_cut_off):
        if length % 20 == 0:
            network, version = weights.snapshot()
        if chance.random() < max(0.02, 1 - version / 200):
            action = int(chance.integers(2))
        else:
            action = int(forward(network, obs)[-1].argmax())
        next_obs, reward, fell, is_cut_off, _ = env.step(action)
        step = {"obs": obs, "action": action, "reward": reward, "fell": False}
        key = buffer.add(step, after=key, timeout=5)
        obs, length = next_obs, length + 1
    # The final observation is only ever seen through the windows of the steps before it.
    step = {"obs": obs, "action": 0, "reward": 0.0, "fell": fell}
    buffer.add(step, 0, after=key, last=True, timeout=5)
    return length  # Each step's reward is 1.


class Learner:
    """Double DQN with n-step returns and prioritized replay, trained by RMSprop."""

    def __init__(self, buffer, weights):
        self.buffer, self.weights, self.updates = buffer, weights, 0
        self.network = {name: array.copy() for name, array in weights.read().items()}
        self.squares = dict.fromkeys(self.network, 0)

    def update(self):
        if self.updates % TARGET_LAG == 0:
            self.target = {name: array.copy() for name, array in self.network.items()}
        window = dict.fromkeys(["obs", "reward", "fell"], (0, STEPS_AHEAD))
        sample = self.buffer.sample(BATCH, window=window, complete=True, timeout=1)
        layers = forward(self.network, sample.data["obs"][:, 0])
        taken = np.arange(BATCH), sample.data["action"]
        errors = layers[-1][taken] - self.wanted_values(sample)
        self.buffer.update_priorities(sample.keys, np.abs(errors) + 0.01)

        slope = np.zeros_like(layers[-1])
        slope[taken] = sample.weights * errors / BATCH
        self.updates += 1
        for name, gradient in backward(self.network, layers, slope).items():
            self.squares[name] += (gradient**2 - self.squares[name]) / min(self.updates, 100)
            self.network[name] -= LEARNING_RATE * gradient / (np.sqrt(self.squares[name]) + 1e-6)
        if self.updates % PUBLISH_EVERY == 0:
            self.weights.assign(self.network)

    def wanted_values(self, sample):
        """Where an episode ends early, a window repeats its final step, whose reward is 0."""
        rewards = sample.data["reward"][:, :-1] @ DISCOUNT ** np.arange(STEPS_AHEAD)
        obs, fell = sample.data["obs"][:, -1], sample.data["fell"][:, -1]
        best = forward(self.network, obs)[-1].argmax(1)
        later = forward(self.target, obs)[-1][np.arange(BATCH), best]
        return rewards + ~fell * DISCOUNT ** sample.mask["obs"][:, 1:].sum(1) * later


def open_resources(checkpoint, seed):
    if checkpoint and checkpoint.exists():
        # In a container of its own, since a killed run's actors may still hold the old names.
        saved = shmres.restore(checkpoint, container=f"dqn-{os.getpid()}")
        print(f"resuming with {saved['buffer'].size():,} steps")
        return saved
    options = {"alpha": 0.6, "min_size": 1000, "samples_per_insert": 16, "seed": seed}
    return {
        "buffer": shmres.ReplayBuffer(100_000, STEP, [(4,), (), (), ()], **options),
        "weights": shmres.Variable(new_network(np.random.default_rng(seed))),
    }


def train(resources, options):
    """Return the mean of the latest returns, once that or the time has reached its limit."""
    buffer, weights = resources["buffer"], resources["weights"]
    learner, returns = Learner(buffer, weights), shmres.FIFOQueue(None, float, ())
    actors, recent, mean = [], [], 0.0
    seeds = np.random.SeedSequence([options.seed, weights.version])
    end = time.monotonic() + options.seconds
    layout = "mean return {n:.0f}/{total:.0f} |{bar}| {elapsed}{postfix}"
    with tqdm(total=options.goal, bar_format=layout, disable=None) as bar:
        while mean < options.goal and time.monotonic() < end:
            actors = [actor for actor in actors if actor.is_alive()]
            while len(actors) < options.actors:
                arguments = buffer, weights, returns, *seeds.spawn(1)
                actors.append(multiprocessing.Process(target=act, args=arguments, daemon=True))
                actors[-1].start()
                bar.write(f"actor {actors[-1].pid} started")
            with contextlib.suppress(shmres.DeadlineExceededError):  # Have the actors died?
                for _ in range(PUBLISH_EVERY):
                    learner.update()
                    if options.checkpoint and learner.updates % SAVE_EVERY == 0:
                        shmres.save(options.checkpoint, resources)
            if returns.size():
                recent = [*recent, *returns.dequeue_many(returns.size())][-RECENT:]
                mean = sum(recent) / RECENT
                bar.n = min(mean, options.goal)
                bar.set_postfix_str(f"{buffer.stats()['added']:,} steps")
    return mean


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--goal", type=float, default=400, help="the mean return to stop at")
    parser.add_argument("--seconds", type=float, default=300, help="to give up after")
    parser.add_argument("--checkpoint", type=Path, help="a file to resume from and to save to")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)

    start, resources = time.monotonic(), open_resources(options.checkpoint, options.seed)
    mean, buffer = train(resources, options), resources["buffer"]
    if options.checkpoint:
        shmres.save(options.checkpoint, resources)
    buffer.close()  # only now, since a checkpoint of a closed buffer is closed too
    for actor in multiprocessing.active_children():
        actor.join()
    steps, seconds = buffer.stats()["added"], time.monotonic() - start
    print(f"mean return {mean:.0f} after {steps:,} steps and {seconds:.0f} s")


if __name__ == "__main__":
    main()
