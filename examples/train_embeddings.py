"""Several processes train one embedding table with atomic sparse updates, on made-up ratings."""

import multiprocessing

import numpy as np

import shmres

ITEMS, WIDTH, BATCH, WORKERS = 2000, 16, 512, 3
HIDDEN = np.random.default_rng(0).normal(0, 0.7, (ITEMS, 4))  # what the ratings come from


def errors_on_a_batch(table, chance):
    pairs = chance.integers(0, ITEMS, (2, BATCH))
    rows = table.gather(pairs)
    return pairs, rows, rows.prod(axis=0).sum(axis=1) - HIDDEN[pairs].prod(axis=0).sum(axis=1)


def train(table):
    chance = np.random.default_rng()
    for _ in range(50):
        pairs, rows, errors = errors_on_a_batch(table, chance)
        table.scatter_sub(pairs, 0.05 * errors[:, None] * rows[::-1])


def main():
    chance = np.random.default_rng(1)
    table = shmres.Variable(chance.normal(0, 0.1, (ITEMS, WIDTH)), dtype="float32")
    for _ in range(5):
        workers = [multiprocessing.Process(target=train, args=(table,)) for _ in range(WORKERS)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        loss = np.mean(errors_on_a_batch(table, chance)[2] ** 2)
        print(f"version {table.version}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
