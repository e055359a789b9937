"""Fuzz targets for our parsers. `make fuzz` drives them with atheris; the tests, at random.

An input is a script, which chooses a seed and then damages it. A target returns whether the result
was accepted. Any exception, crash, hang or leftover segment is a finding.
"""

import contextlib
import os
import pkgutil
import resource
import tempfile
import warnings
from unittest import mock

import numpy as np

import shmres
from fuzz.script import Script
from shmres.store.segment_file import all_files

TARGETS = {  # By name, so that only those that use PyTorch import it.
    "checkpoints": ("stored:checkpoint_seeds", "stored:checkpoint"),
    "segments": ("stored:segment_seeds", "stored:segment"),
    "handles": ("handles:seeds", "handles:handle"),
    "states": ("states:seeds", "states:state"),
    "folders": ("folders:seeds", "folders:folder"),
}
LARGEST_FILE = 16 << 20  # so that a made-up size cannot fill the machine


@contextlib.contextmanager
def prepared(name):
    """Gives a function of an input, and the inputs that choose a seed and leave it whole."""
    make_seeds, target = (pkgutil.resolve_name(f"fuzz.{one}") for one in TARGETS[name])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
        mock.patch.object(os, "fsync", lambda _: None),  # noqa: PT008 (a Mock keeps its calls)
    ):
        seeds = make_seeds()

        def run(data):
            script = Script(data)
            is_accepted = target(script.choose(seeds), script)
            left = [(file.name, file.segment.is_attended()) for file in all_files()]
            assert not left, f"segments were left behind, attended or not: {left}"
            return is_accepted

        resource.setrlimit(resource.RLIMIT_FSIZE, (LARGEST_FILE, limits[1]))
        try:
            yield run, [bytes([number]) for number in range(len(seeds))]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            shmres.gc()
