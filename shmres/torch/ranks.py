"""The ranks that share a DataLoader's epochs."""

import os
import uuid
from typing import Any, Self

import torch.distributed as dist

from shmres.errors import FailedPreconditionError, InvalidArgumentError
from shmres.loader.plan import worker_count
from shmres.loader.ranks import Ranks
from shmres.torch import groups
from shmres.torch.groups import has_group, rank_in_group


class GuessedCount(int):
    """Of workers, for `num_workers=None`, until the ranks can tell how many share this host.

    It keeps that meaning in a loader that a framework rebuilds from another's attributes.
    """


def guessed_workers() -> GuessedCount:
    return GuessedCount(worker_count(None, int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))


class JobRanks:
    """Found at their first use, since a loader may be built before the process group."""

    def __init__(self, is_distributed: bool, group: Any) -> None:
        self.is_distributed = is_distributed
        self.regroup(group)

    def __reduce__(self) -> tuple[Any, ...]:
        return JobRanks, (self.is_distributed, self.group)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self.group)] = self.group  # It cannot be copied, and is also `loader.group`.
        return type(self)(self.is_distributed, self.group)

    def regroup(self, group: Any) -> None:
        """A process group, a DeviceMesh of one dimension, or None for the whole job."""
        if getattr(group, "ndim", None) == 1:
            group = group.get_group()
        if group is not None and not (self.is_distributed and isinstance(group, dist.ProcessGroup)):
            raise InvalidArgumentError(
                f"DataLoader: group= needs distributed=True, and a process group that has this "
                f"rank in it, not {group!r}"
            )
        self.group = group
        self._found: Ranks | None = None

    @property
    def has_twins(self) -> bool:
        """Whether ranks of other groups are to get the same batches."""
        return self.group is not None and rank_in_group(self.group)[1] < rank_in_group()[1]

    def guess(self) -> Ranks:
        """Enough for lengths, without a word to the other ranks."""
        if self._found or not self.is_distributed:
            return self._found or Ranks()
        rank, count = rank_in_group(self.group)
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
        group, home = self.group, (os.uname().nodename, os.environ.get("GROUP_RANK"))
        homes, names = zip(*groups.gather((home, uuid.uuid4().hex), group), strict=True)
        nodes = [list(dict.fromkeys(homes)).index(home) for home in homes]
        order = sorted(range(len(homes)), key=nodes.__getitem__)

        def gather(value: Any) -> list[Any]:
            values = groups.gather(value, group)
            return [values[rank] for rank in order]

        rank, mailbox = order.index(dist.get_rank(group)), groups.Mailbox(group, names[0])
        self._found = Ranks(rank, tuple(sorted(nodes)), gather, mailbox)
        return self._found

    def agreed_workers(self) -> int:
        """For `num_workers=None`. Ranks that share an epoch all have as many."""
        is_told = "LOCAL_WORLD_SIZE" in os.environ and not self.is_distributed  # It may be alone.
        count = guessed_workers() if is_told else worker_count(None, groups.ranks_on_this_host())
        return int(min(self.find().gather(count)))
