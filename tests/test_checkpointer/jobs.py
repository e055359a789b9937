"""Jobs of several ranks on gloo. They are forked, so that each need not import torch."""

import os
import random
import uuid

import numpy as np
import pytest
from support import Child

torch = pytest.importorskip("torch", reason="needs PyTorch: make test TORCH=torch==2.13.0")

import torch.distributed as dist  # noqa: E402

from shmres.torch import Checkpointer, DataLoader  # noqa: E402

nn = torch.nn
LENGTH = 96


def launch(ranks, folder, function, *arguments):
    """The ranks have one process group of the kernel's, which is the first one's."""
    torch.optim.SGD([torch.zeros(1)]).zero_grad()  # It imports much.
    store = folder.with_name(f"store {uuid.uuid4().hex}")

    def run(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
        random.seed(rank), np.random.seed(rank), torch.manual_seed(rank)
        return function(folder, *arguments)

    children = []
    for rank in range(ranks):
        children.append(Child(run, rank))
        os.setpgid(children[-1].pid, children[0].pid)
    return children


def run(*arguments):
    return [child.result() for child in launch(*arguments)]


class Augmented:
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return index, torch.randn(6) + index / LENGTH + random.random() * np.random.rand()


def parts_of(wrap, **options):
    layers = nn.Linear(6, 15), nn.BatchNorm1d(15), nn.ReLU(), nn.Dropout(), nn.Linear(15, 1)
    model = wrap(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 17)
    loader = DataLoader(Augmented(), 4, shuffle=True, distributed=True, seed=1, **options)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}


def learn(parts, indices, inputs):
    parts["optimizer"].zero_grad()
    (parts["model"](inputs)[:, 0] - indices / LENGTH).square().mean().backward()
    parts["optimizer"].step()
    parts["scheduler"].step()


def weights_of(model):
    """This rank's bytes."""
    local = [one.to_local() if hasattr(one, "to_local") else one for one in model.parameters()]
    return b"".join(one.detach().numpy().tobytes() for one in local)


def train(folder, wrap, last_step, extra=dict):
    """To that step, or else to the end of the epoch. Returns the weights before and after too."""
    parts, seen = parts_of(wrap), []
    with Checkpointer(folder, parts | extra()) as checkpoints:
        step = checkpoints.restore()
        before = weights_of(parts["model"])
        for indices, inputs in parts["loader"]:
            learn(parts, indices, inputs)
            seen += indices.tolist()
            checkpoints.save(step := step + 1, disk=False)
            if step == last_step:
                break
    assert (folder / f"step-{step}").exists()
    return {"before": before, "after": weights_of(parts["model"]), "seen": seen}
