"""The DQN example learns through the death of its actor, and resumes."""

import os
import re
import signal

import pytest
from support import until
from test_examples import output, start

import shmres


def steps_in(text):
    return [int(count.replace(",", "")) for count in re.findall(r"([\d,]+) steps", text)]


@pytest.mark.slow
def test_it_learns_on_after_a_kill_and_resumes(tmp_path):
    pytest.importorskip("gymnasium")
    arguments = "dqn_cartpole.py", "--actors=1", f"--checkpoint={tmp_path / 'dqn.ckpt'}"
    run = start(*arguments, "--goal=400")
    actor = int(run.stdout.readline().split()[1])
    (buffer,) = (
        shmres.attach(handle)
        for handle in shmres.list_resources()
        if handle.maybe_type_name == "shmres.ReplayBuffer"
    )
    until(lambda: buffer.stats()["sampled"])
    os.kill(actor, signal.SIGKILL)
    text = output(run)
    assert "started" in text
    assert int(re.search(r"mean return (\d+)", text)[1]) >= 400

    resumed = output(start(*arguments, "--goal=30"))
    assert "resuming" in resumed
    assert buffer.stats()["added"] >= steps_in(resumed)[0] > 1000
    assert steps_in(resumed)[1] > steps_in(resumed)[0]
