"""The ranks of a torchrun job."""

import os
import warnings
from typing import Any

import torch
import torch.distributed as dist

from shmres.errors import FailedPreconditionError
from shmres.loader.ranks import Ranks
from shmres.workers.failures import WorkerLost


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_in_group() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    return (dist.get_rank(), dist.get_world_size()) if has_group() else (0, 1)


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


class JobRanks:
    """Found at their first use, since a loader may be built before the process group."""

    def __init__(self, is_distributed: bool) -> None:
        self._is_distributed = is_distributed
        self._found: Ranks | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return JobRanks, (self._is_distributed,)

    def guess(self) -> Ranks:
        """Enough for lengths, without a word to the other ranks."""
        if self._found or not self._is_distributed:
            return self._found or Ranks()
        rank, count = rank_in_group()
        if not has_group():
            rank, count = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        return Ranks(rank, (0,) * count)

    def find(self) -> Ranks:
        """Every rank must call it. A node is one launcher's processes on one host."""
        if self._found or len(self.guess()) == 1:
            return self.guess()
        if not has_group():
            raise FailedPreconditionError(
                "DataLoader: distributed=True needs torch.distributed.init_process_group() before "
                "the loader is used"
            )
        _warn_of_an_unset_device()
        homes = _gather((os.uname().nodename, os.environ.get("GROUP_RANK")))
        nodes = [list(dict.fromkeys(homes)).index(home) for home in homes]
        order = sorted(range(len(homes)), key=nodes.__getitem__)

        def gather(value: Any) -> list[Any]:
            values = _gather(value)
            return [values[rank] for rank in order]

        self._found = Ranks(order.index(dist.get_rank()), tuple(sorted(nodes)), gather)
        return self._found


def _warn_of_an_unset_device() -> None:
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    has_own_gpu = dist.get_backend() == "nccl" and 0 < local_rank < torch.cuda.device_count()
    if has_own_gpu and torch.cuda.current_device() == 0:
        warnings.warn(
            f"DataLoader: the ranks agree through NCCL, which uses the current device, and "
            f"local rank {local_rank} is on device 0; call torch.cuda.set_device({local_rank}) "
            f"first, or this and state_dict() may hang",
            RuntimeWarning,
            stacklevel=5,
        )


def _gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    try:
        dist.all_gather_object(values, value)
    except RuntimeError as error:
        raise WorkerLost(
            f"DataLoader: another rank did not answer, so it has died or has not made the same "
            f"call: {error}"
        ) from error
    return values
