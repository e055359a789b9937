"""train_ddp.py under torchrun."""

import os
import re
import signal
from pathlib import Path

import pytest
from support import until
from test_torch.test_torchrun import ROOT, finish, launch

from test_checkpointer.watching import steps_in

FASHION = Path("/usr/share/datasets/fashion-mnist")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("torchrun"),
    pytest.mark.skipif(not FASHION.exists(), reason="needs dataset-fashion-mnist"),
]


def test_the_ddp_example_trains_and_resumes(folder):
    program = [ROOT / "examples" / "train_ddp.py", FASHION, f"--checkpoints={folder}"]
    finish(launch([2], *program, "--stop-at=30"))
    launchers = launch([2], "--max-restarts=1", *program)
    try:
        until(lambda: 100 in steps_in(folder))
        ranks = Path(f"/proc/{launchers[0].pid}/task/{launchers[0].pid}/children").read_text()
        os.killpg(int(ranks.split()[-1]), signal.SIGKILL)
    finally:
        output = finish(launchers)
    first, second = map(int, re.findall(r"starting at step (\d+)", output))
    assert (first, second >= 100) == (30, True)
    step, accuracy = re.findall(r"step (\d+), test accuracy ([\d.]+)%", output)[-1]
    assert (int(step), float(accuracy) > 80) == (2 * 235, True)
