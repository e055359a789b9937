"""Trains on a folder of JPEG files, with one list of their paths and one decoding of each."""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

# The workers need the cores more than these small matrix products do. numpy reads this on import.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
from mnist_files import SIDE, open_split
from PIL import Image

import shmres

FASHION = Path("/usr/share/datasets/fashion-mnist")


class JpegFolder:
    """An ordinary map-style dataset, but for one line. Each subfolder is a class."""

    def __init__(self, folder):
        self.classes = sorted(path.name for path in folder.iterdir() if path.is_dir())
        self.samples = shmres.SharedList(  # Workers would each come to copy a plain list.
            (str(path), label)
            for label, name in enumerate(self.classes)
            for path in sorted((folder / name).rglob("*"))
            if path.suffix.lower() in (".jpg", ".jpeg")
        )

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        with Image.open(path) as image:
            return np.array(image.convert("L").resize((SIDE, SIDE))), label


def augment(sample):
    """After the cache, so that each epoch flips other images, and the cache holds small bytes."""
    pixels, label = sample
    pixels = pixels[:, ::-1] if random.random() < 0.5 else pixels
    return pixels.ravel().astype(np.float32) / 255 - 0.4, label


def train(folder, workers, epochs):
    dataset = shmres.CachedDataset(JpegFolder(folder), max_bytes=1 << 30, transform=augment)
    if not len(dataset):
        raise SystemExit(f"{folder} has no subfolders with JPEG files")
    weights = np.zeros((SIDE * SIDE, len(dataset.classes)), np.float32)
    with shmres.Loader(dataset, batch_size=32, num_workers=workers) as loader:
        for epoch in range(1, epochs + 1):
            start, misses, right = time.perf_counter(), dataset.stats()["misses"], 0
            for inputs, labels in loader:
                scores = inputs @ weights
                right += np.sum(scores.argmax(axis=1) == labels)
                errors = np.exp(scores - scores.max(axis=1, keepdims=True))
                errors /= errors.sum(axis=1, keepdims=True)
                errors[np.arange(len(labels)), labels] -= 1
                weights -= 0.003 / epoch * (inputs.T @ errors)
            print(
                f"epoch {epoch}: {len(dataset) / (time.perf_counter() - start):,.0f} images/s, "
                f"{dataset.stats()['misses'] - misses:,} decoded, "
                f"training accuracy {right / len(dataset):.1%}"
            )


def write_jpegs(folder, count):
    """From Zalando's Fashion-MNIST, enlarged so that decoding costs something."""
    if not FASHION.exists():
        raise SystemExit("give a folder of JPEG files, or install Debian's dataset-fashion-mnist")
    images, labels = (reader.read_up_to(count).values for reader in open_split(FASHION, "train"))
    for number, (pixels, (label,)) in enumerate(zip(images, labels, strict=True)):
        (folder / str(label)).mkdir(exist_ok=True)
        image = Image.fromarray(pixels.reshape(SIDE, SIDE)).resize((224, 224))
        image.save(folder / str(label) / f"{number}.jpg")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="with a subfolder for each class")
    parser.add_argument("--count", type=int, default=10_000, help="to make, without a folder")
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    if options.folder:
        if not options.folder.is_dir():
            parser.error(f"{options.folder} is not a folder")
        train(options.folder, options.workers, options.epochs)
        return
    print(f"No folder was given, so {options.count:,} JPEG files are made from Fashion-MNIST.")
    with tempfile.TemporaryDirectory() as folder:
        write_jpegs(Path(folder), options.count)
        train(Path(folder), options.workers, options.epochs)


if __name__ == "__main__":
    main()
