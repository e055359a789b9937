"""Trains a classifier twice, kills workers the second time, and compares the weights."""

import argparse
import os
import random
import signal
import tempfile
from pathlib import Path

# The workers need the cores more than these small matrix products do. numpy reads this on import.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
from mnist_files import CLASSES, PIXELS, SIDE, open_split, read_all, write_synthetic

import shmres

BATCH = 128


class Images:
    def __init__(self, folder, split):
        self.pixels, labels = map(read_all, open_split(folder, split))
        self.labels = labels[:, 0]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.pixels[index], self.labels[index]


def erase_a_row(sample):
    """It is random, so a replacement must draw the numbers that the dead worker would have."""
    image, label = sample
    image = image.copy()
    image.reshape(SIDE, SIDE)[random.randrange(SIDE)] = 0
    return image, label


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


def train(images, test_images, options, *, kill):
    model = SoftmaxClassifier()
    with shmres.Loader(
        images, BATCH, shuffle=True, seed=0, num_workers=options.workers, transform=erase_a_row
    ) as loader:
        for epoch in range(1, options.epochs + 1):
            for step, (pixels, labels) in enumerate(loader):
                model.learn(pixels, labels, rate=0.1 / epoch)
                if kill and step == len(loader) // 2:
                    victim = random.choice(loader.stats()["worker_pids"])
                    print(f"  kill -9 {victim}", flush=True)
                    os.kill(victim, signal.SIGKILL)
            accuracy = np.mean(model.predict(test_images.pixels) == test_images.labels)
            print(f"  epoch {epoch}: test accuracy {accuracy:.1%}", flush=True)
    return model.weights.tobytes() + model.bias.tobytes()


def compare_runs(folder, options):
    splits = Images(folder, "train"), Images(folder, "t10k")
    print("An unbroken run:")
    unbroken = train(*splits, options, kill=False)
    print("The same run, with a worker killed in the middle of each epoch:")
    if train(*splits, options, kill=True) != unbroken:
        raise SystemExit("The weights differ.")
    print("The weights are the same, bit for bit.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="MNIST-layout files, gzipped or not")
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    if options.workers < 1 or options.epochs < 1:
        parser.error("--workers and --epochs must be at least 1, or there is nobody to kill")
    if options.folder:
        compare_runs(options.folder.expanduser(), options)
        return
    print("No data folder was given, so the data is synthetic: noisy patterns, not real images.")
    with tempfile.TemporaryDirectory() as folder:
        write_synthetic(Path(folder))
        compare_runs(Path(folder), options)


if __name__ == "__main__":
    try:
        main()
    except shmres.ShmresError as error:
        raise SystemExit(f"{type(error).__name__}: {error}") from None
