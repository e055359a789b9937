"""`shmres doctor`: the ways in which a machine lets shared memory down, each with its remedy."""

import configparser
import os
import pwd
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from shmres.cli.inventory import survey
from shmres.cli.output import plain
from shmres.store.cgroups import cgroup_folders
from shmres.store.identity import DIRECTORY
from shmres.wording import counted

_SMALL = 256 << 20  # Scripts count on the exit code to catch Docker's default.
_ENOUGH_FOR_A_LOADER = 64_000_000
_NEARLY = 0.9
_UNLIMITED = 2**62
_FIRST_REGULAR_UID = 1000  # RemoveIPC spares root and system users
_ENLARGE = (
    "docker run --shm-size=8g; in Kubernetes, an emptyDir with medium: Memory at /dev/shm; on a "
    "host, mount -o remount,size=8g /dev/shm"
)


class Finding(NamedTuple):
    check: str
    summary: str
    remedy: str | None = None
    """None if all is well."""


def examine() -> list[Finding]:
    if not os.access(DIRECTORY, os.W_OK):
        return [Finding("size", f"{DIRECTORY} is missing or not writable", "mount a tmpfs there")]
    space = shutil.disk_usage(DIRECTORY)
    return [
        _size(space.total),
        _free_space(space.total, space.free),
        memory_limit(Path("/"), space.free),
        _stale_segments(),
        remove_ipc(Path("/"), os.geteuid()),
    ]


def findings_table(findings: list[Finding]) -> Table:
    table = Table.grid(Column(), Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for check, summary, remedy in findings:
        verdict = Text("problem", "red") if remedy else Text("ok", "green")
        table.add_row(verdict, check, plain(summary))
        if remedy:
            table.add_row("", "", plain(f"Remedy: {remedy}", "cyan"))
    return table


def _size(total: int) -> Finding:
    summary = f"{DIRECTORY} holds {decimal(total) if total else 'any amount'}"
    if not 0 < total < _SMALL:
        return Finding("size", summary)
    if total >= _ENOUGH_FOR_A_LOADER:
        summary += ", which is enough if you only switch the DataLoader, but little for the rest"
    return Finding("size", summary, _ENLARGE)


def _free_space(total: int, free: int) -> Finding:
    summary = f"{decimal(free) if total else 'all'} of it is free"
    remedy = f"remove what `shmres ls` and `ls -l {DIRECTORY}` show is not needed, or enlarge it"
    return Finding("free space", summary, remedy if free < (1 - _NEARLY) * total else None)


def _stale_segments() -> Finding:
    stale = [listing.bytes for listing in survey() if listing.state == "stale"]
    if not stale:
        return Finding("stale segments", "none")
    summary = f"{counted(len(stale), 'segment')} ({decimal(sum(stale))}) that only the dead held"
    return Finding("stale segments", summary, "shmres gc")


def memory_limit(root: Path, free: int) -> Finding:
    """Pages of /dev/shm count against the cgroup of the process that allocates them."""
    limits = [int(text) for file in _limit_files(root) if (text := _read(file).strip()).isdigit()]
    if (limit := min(limits, default=_UNLIMITED)) >= _UNLIMITED:
        return Finding("memory limit", "this cgroup has none")
    summary = f"this cgroup may use {decimal(limit)}, and shared memory counts against that"
    remedy = (
        f"{DIRECTORY} has more room than that, so too large a resource brings the OOM killer and "
        f"not an error: bound queues with max_bytes=, make {DIRECTORY} smaller, or raise the limit "
        f"(docker --memory, Kubernetes resources.limits.memory, Slurm --mem)"
    )
    return Finding("memory limit", summary, remedy if limit < free else None)


def _limit_files(root: Path) -> list[Path]:
    names = "memory.max", "memory.limit_in_bytes"
    return [folder / name for folder in cgroup_folders(root, "memory") for name in names]


def remove_ipc(root: Path, uid: int) -> Finding:
    check = "RemoveIPC"
    if not (root / "run/systemd/seats").exists():
        return Finding(check, "systemd-logind is not running here")
    if uid < _FIRST_REGULAR_UID:
        return Finding(check, "it spares root and system users")
    settings = configparser.ConfigParser(strict=False, allow_no_value=True, interpolation=None)
    for file in _logind_files(root):
        settings.read_string("[Unnamed]\n" + re.sub(r"(?m)^[ \t]+", "", _read(file)))
    setting = settings.get("Login", "RemoveIPC", fallback="") or ""
    if setting.lower() in ("no", "false", "off", "0"):
        return Finding(check, "it is switched off")
    if any(_is_user(file.name, uid) for file in root.glob("var/lib/systemd/linger/*")):
        return Finding(check, "this user lingers, so logging out removes nothing")
    return Finding(
        check,
        f"systemd deletes this user's files in {DIRECTORY} when their last login ends",
        "loginctl enable-linger; or set RemoveIPC=no in /etc/systemd/logind.conf",
    )


def _logind_files(root: Path) -> list[Path]:
    """The main file and then the drop-ins by name. A later folder hides an earlier one's file."""
    folders = [root / prefix / "systemd" for prefix in ("usr/lib", "usr/local/lib", "run", "etc")]
    mains = [file for folder in folders for file in folder.glob("logind.conf")]
    extras = {file.name: file for folder in folders for file in folder.glob("logind.conf.d/*.conf")}
    return mains[-1:] + [extras[name] for name in sorted(extras)]


def _is_user(name: str, uid: int) -> bool:
    try:
        return pwd.getpwnam(name).pw_uid == uid
    except KeyError:
        return False


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
