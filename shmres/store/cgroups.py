"""The cgroups that limit this process."""

import contextlib
import re
from pathlib import Path


def cgroup_folders(root: Path, controller: str) -> list[Path]:
    """Its own and those above it, in either version of cgroups."""
    folders = []
    with contextlib.suppress(OSError):
        text = (root / "proc/self/cgroup").read_text(errors="replace")
        for controllers, group in re.findall(r"^\d+:(.*?):/(.*)", text, re.M):
            if controllers == "" or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / controllers
                folders += [mount / up for up in Path(group, "file").parents]
    return folders
