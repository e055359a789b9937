"""DDP training on MNIST-layout files. Run again, it goes on from its last checkpoint.

torchrun --nproc-per-node=2 examples/train_ddp.py /usr/share/datasets/fashion-mnist
"""

import argparse
import functools
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from mnist_files import CLASSES, PIXELS, open_split, with_labels

from shmres.torch import DataLoader


def loader_for(folder, split, **options):
    images, labels = open_split(folder, split)
    transform = functools.partial(with_labels, labels)
    return DataLoader(images, 128, distributed=True, records_transform=transform, **options)


def accuracy(model, loader):
    """Exact: an unshuffled loader gives each sample to one rank, and repeats none."""
    counts = np.zeros(2, np.int64)
    with torch.no_grad():
        for batch in loader:
            right = model(batch["image"] / 255).argmax(dim=1) == batch["label"]
            counts += int(right.sum()), len(right)
    dist.all_reduce(torch.from_numpy(counts))
    return counts[0] / counts[1]


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(options):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(PIXELS, 128), nn.ReLU(), nn.Linear(128, CLASSES))
    optimizer = torch.optim.Adam(model.parameters(), 0.002)
    loader = loader_for(options.folder, "train", shuffle=True, shuffle_buffer=10_000, num_workers=1)
    test_loader = loader_for(options.folder, "t10k")
    parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if options.checkpoint.exists():
        saved = torch.load(options.checkpoint, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        say(f"resuming at step {(step := saved['step'])}")

    def save():
        state = {name: part.state_dict() for name, part in parts.items()}  # on every rank
        if dist.get_rank() == 0:
            torch.save(state | {"step": step}, unfinished := options.checkpoint.with_suffix(".tmp"))
            unfinished.replace(options.checkpoint)
        say(f"saved at step {step}")

    parallel = nn.parallel.DistributedDataParallel(model)
    while loader.epoch < options.epochs:
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel(batch["image"] / 255), batch["label"]).backward()
            optimizer.step()
            step += 1
            if step % 100 == 0 or step == options.stop_at:
                save()
            if step == options.stop_at:
                return
        say(f"epoch {loader.epoch}, step {step}, test accuracy {accuracy(model, test_loader):.1%}")
    save()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--stop-at", type=int, help="save and stop at this step")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    train(options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
