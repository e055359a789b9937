"""How many CPUs this process may keep busy."""

import contextlib
import math
import os
import re
from pathlib import Path


def available_cpus(root: Path = Path("/")) -> int:
    """Those that it may run on, or its cgroup's quota if that is less."""
    quotas = [math.ceil(quota) for folder in _groups(root) if (quota := _quota(folder))]
    return min([len(os.sched_getaffinity(0)), *quotas])


def _groups(root: Path) -> list[Path]:
    """This process's cgroup and those above it, in either version of cgroups."""
    folders = []
    with contextlib.suppress(OSError):
        text = (root / "proc/self/cgroup").read_text(errors="replace")
        for controllers, group in re.findall(r"^\d+:(.*?):/(.*)", text, re.M):
            if controllers == "" or "cpu" in controllers.split(","):
                mount = root / "sys/fs/cgroup" / controllers
                folders += [mount / up for up in Path(group, "file").parents]
    return folders


def _quota(folder: Path) -> float | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # There is no such file, or no limit.
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            return quota / period if quota > 0 else None
    return None
