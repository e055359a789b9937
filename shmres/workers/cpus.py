"""How many CPUs this process may keep busy."""

import contextlib
import math
import os
from pathlib import Path

from shmres.store.cgroups import cgroup_folders


def available_cpus(root: Path = Path("/")) -> int:
    """Those that it may run on, or its cgroup's quota if that is less."""
    quotas = [
        math.ceil(quota) for folder in cgroup_folders(root, "cpu") if (quota := _quota(folder))
    ]
    return min([len(os.sched_getaffinity(0)), *quotas])


def _quota(folder: Path) -> float | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # There is no such file, or no limit.
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            return quota / period if quota > 0 else None
    return None
