"""Workers share one reader and feed one shuffle queue; a trainer learns from its batches."""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

# The workers need the cores more than these small matrix products do. numpy reads this on import.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
from mnist_files import CLASSES, PIXELS, open_split, read_all, with_labels, write_synthetic
from tqdm import tqdm

import shmres

BATCH = 128


def feed(images, labels, queue):
    """A worker. The shared cursor hands each image to exactly one of them."""
    with queue.producer():
        for records in images.batches(256):
            queue.enqueue_many(with_labels(labels, records))


def shuffled_batches(images, labels, workers):
    """One epoch. If a worker fails or is killed, this raises WorkerError instead of hanging."""
    images.reset()
    with shmres.RandomShuffleQueue(
        10_000,
        5_000,
        dtypes={"image": "uint8", "label": "int64"},
        shapes={"image": (PIXELS,), "label": ()},
        producers=workers,
    ) as queue:
        processes = [
            multiprocessing.Process(target=feed, args=(images, labels, queue), daemon=True)
            for _ in range(workers)
        ]
        for process in processes:
            process.start()
        yield from queue.batches(BATCH)
        for process in processes:
            process.join()


class SoftmaxClassifier:
    def __init__(self):
        self.weights = np.zeros((PIXELS, CLASSES), np.float32)
        self.bias = np.zeros(CLASSES, np.float32)

    def learn(self, images, labels, rate):
        inputs = self._inputs(images)
        scores = inputs @ self.weights + self.bias
        errors = np.exp(scores - scores.max(axis=1, keepdims=True))
        errors /= errors.sum(axis=1, keepdims=True)
        errors[np.arange(len(labels)), labels] -= 1
        self.weights -= rate / BATCH * (inputs.T @ errors)
        self.bias -= rate / BATCH * errors.sum(axis=0)

    def predict(self, images):
        return (self._inputs(images) @ self.weights + self.bias).argmax(axis=1)

    @staticmethod
    def _inputs(images):
        return images.astype(np.float32) / 255 - 0.4


def train(folder, workers, epochs):
    images, labels = open_split(folder, "train")
    test_images, test_labels = (read_all(reader) for reader in open_split(folder, "t10k"))
    total, model = len(read_all(labels)), SoftmaxClassifier()
    tqdm.monitor_interval = 0  # Its thread would make forking the workers unsafe.
    for epoch in range(1, epochs + 1):
        start = time.perf_counter()
        with tqdm(total=total, desc=f"epoch {epoch}", unit=" records", leave=False) as progress:
            for batch in shuffled_batches(images, labels, workers):
                model.learn(batch["image"], batch["label"], rate=0.1 / epoch)
                progress.update(len(batch["label"]))
            speed = progress.n / (time.perf_counter() - start)
        accuracy = np.mean(model.predict(test_images) == test_labels[:, 0])
        print(f"epoch {epoch}: {speed:,.0f} records/s, test accuracy {accuracy:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="MNIST-layout files, gzipped or not")
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    if options.folder:
        train(options.folder.expanduser(), options.workers, options.epochs)
        return
    print("No data folder was given, so the data is synthetic: noisy patterns, not real images.")
    with tempfile.TemporaryDirectory() as folder:
        write_synthetic(Path(folder))
        train(Path(folder), options.workers, options.epochs)


if __name__ == "__main__":
    try:
        main()
    except shmres.ShmresError as error:
        raise SystemExit(f"{type(error).__name__}: {error}") from None
