"""A learner publishes its policy; actors play with the latest one and send back what happened."""

import multiprocessing

import numpy as np

import shmres

ACTORS, STEPS = 3, 300
PAYOUTS = np.array([0.1, 0.3, 0.9, 0.2])  # of a row of slot machines


def softmax(scores):
    weights = np.exp(scores - scores.max())
    return weights / weights.sum()


def act(policy, experience):
    chance = np.random.default_rng()
    while True:
        weights = policy.read()  # No copy, and all of one version, whatever the learner is doing.
        arms = chance.choice(len(PAYOUTS), 32, p=softmax(weights["scores"]))
        try:
            experience.enqueue_many({"arm": arms, "won": chance.random(32) < PAYOUTS[arms]})
        except shmres.CancelledError:
            return


def main():
    scores, baseline = np.zeros(len(PAYOUTS)), 0.0
    policy = shmres.Variable({"scores": scores, "baseline": baseline})
    experience = shmres.FIFOQueue(256, {"arm": int, "won": bool}, {"arm": (), "won": ()})
    for _ in range(ACTORS):
        multiprocessing.Process(target=act, args=(policy, experience), daemon=True).start()

    for step in range(STEPS + 1):
        batch = experience.dequeue_many(128, timeout=60)
        advantages = (batch["won"] - baseline) / len(batch["won"])
        scores += np.bincount(batch["arm"], advantages, len(scores))
        scores -= advantages.sum() * softmax(scores)
        baseline += 0.1 * advantages.sum()
        version = policy.assign({"scores": scores, "baseline": baseline})
        if step % 100 == 0:
            print(f"version {version}: expected payout {softmax(scores) @ PAYOUTS:.2f}")
    experience.close(cancel_pending_enqueues=True)


if __name__ == "__main__":
    main()
