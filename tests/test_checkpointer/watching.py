"""Finding a test's own processes."""

import contextlib
import os
from pathlib import Path


def processes_with(part, *texts):
    """Those whose "cmdline" or "environ" has all the texts."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            data = Path(f"/proc/{pid}/{part}").read_bytes()
            found += [int(pid)] * all(os.fsencode(text) in data for text in texts)
    return found


def writers_of(folder):
    return processes_with("cmdline", "shmres-writer", folder)


def steps_in(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*[0-9]"))
