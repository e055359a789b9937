"""The ranks of a torchrun job."""

import os
from typing import Any

import torch.distributed as dist

from shmres.errors import FailedPreconditionError
from shmres.loader.shares import Ranks


def world_size() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", "1"))


def job_ranks() -> Ranks:
    """Every rank must call it. A node is one launcher's processes on one host."""
    if world_size() == 1:
        return Ranks()
    if not dist.is_initialized():
        raise FailedPreconditionError(
            "DataLoader: distributed=True needs torch.distributed.init_process_group() first"
        )
    homes = _gather((os.uname().nodename, os.environ.get("GROUP_RANK")))
    nodes = [list(dict.fromkeys(homes)).index(home) for home in homes]
    order = sorted(range(len(homes)), key=nodes.__getitem__)

    def gather(value: Any) -> list[Any]:
        values = _gather(value)
        return [values[rank] for rank in order]

    return Ranks(order.index(dist.get_rank()), tuple(sorted(nodes)), gather)


def _gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
