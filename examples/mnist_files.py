"""Data in the layout of MNIST: finding it in a folder, or making some up."""

import struct
from pathlib import Path

import numpy as np

import shmres

SIDE, CLASSES = 28, 10
PIXELS = SIDE * SIDE


def open_split(folder: Path, split: str):
    """Readers of the images and the labels of the "train" or "t10k" split."""
    images = _find(folder, f"{split}-images[-.]idx3-ubyte")
    labels = _find(folder, f"{split}-labels[-.]idx1-ubyte")
    return (
        shmres.FixedLengthRecordReader(images, PIXELS, header_bytes=16),
        shmres.FixedLengthRecordReader(labels, 1, header_bytes=8),
    )


def read_all(reader):
    return np.concatenate([records.values for records in reader.batches(10_000)])


def with_labels(labels, records):
    """A batch of images, with the labels that have the same numbers in their own file."""
    found = labels.read_at(labels.files[0], records.start, len(records))
    return {"image": records.values, "label": found.values[:, 0].astype(np.int64)}


def _find(folder: Path, pattern: str) -> Path:
    for path in (*folder.glob(pattern), *folder.glob(pattern + ".gz")):
        if path.is_file():
            return path
    name = pattern.replace("[-.]", "-")
    raise SystemExit(f"{folder} has neither {name} nor {name}.gz")


def write_synthetic(folder: Path) -> None:
    """Each class is a faint pattern under heavy noise."""
    chance = np.random.default_rng(0)
    patterns = chance.integers(0, 32, (CLASSES, PIXELS), np.uint8)
    for split, count in (("train", 60_000), ("t10k", 10_000)):
        labels = chance.integers(0, CLASSES, count, np.uint8)
        images = patterns[labels] + chance.integers(0, 224, (count, PIXELS), np.uint8)
        header = struct.pack(">4I", 0x803, count, SIDE, SIDE)
        (folder / f"{split}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        header = struct.pack(">2I", 0x801, count)
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(header + labels.tobytes())
