"""DDP training on MNIST-layout files. Kill any of its processes, and it goes on from where it was.

torchrun --nproc-per-node=2 --max-restarts=3 examples/train_ddp.py /usr/share/datasets/fashion-mnist
"""

import argparse
import functools
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from mnist_files import CLASSES, PIXELS, open_split, with_labels

from shmres.torch import Checkpointer, DataLoader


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
    parallel = nn.parallel.DistributedDataParallel(model)
    parts = {"model": parallel, "optimizer": optimizer, "loader": loader}
    with Checkpointer(options.checkpoints, parts) as checkpoints:
        say(f"starting at step {(step := checkpoints.restore())}")
        for epoch in range(loader.epoch, options.epochs):
            for batch in loader:
                optimizer.zero_grad()
                scores = parallel(batch["image"] / 255)
                nn.functional.cross_entropy(scores, batch["label"]).backward()
                optimizer.step()
                step += 1
                checkpoints.save(step, disk=step % 100 == 0)
                if step == options.stop_at:
                    return
            say(f"epoch {epoch + 1}, step {step}, test accuracy {accuracy(model, test_loader):.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--stop-at", type=int, help="stop at this step")
    options = parser.parse_args()
    # torchrun's store outlives a restart, and still holds the addresses of the dead ranks.
    store, rank, ranks = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    train(options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
