"""examples/inference_server.py survives the death of either side."""

import importlib
import subprocess
import sys

import numpy as np
import pytest
from support import DEADLINE, TESTS, Child, in_thread, stuck, until_stat

EXAMPLES = TESTS.parent / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("inference_server")


def observation_for(example, action):
    observation = np.sign(example.WEIGHTS[:, action]).astype("int8")
    assert example.policy(observation) == action
    return observation


def test_the_batch_of_a_killed_server_is_answered_by_the_next(example):
    queues = example.make_queues(3)
    asked = [in_thread(example.ask, *queues, n, observation_for(example, n)) for n in range(3)]
    until_stat(queues[0], "size", 3)
    server = stuck(lambda stay: example.serve(*queues, model=lambda _: stay()))
    assert queues[0].stats()["leased"] == 3
    server.kill()
    Child(example.serve, *queues)
    assert [future.result(DEADLINE) for future in asked] == [0, 1, 2]


def test_the_successor_of_a_killed_actor_gets_its_own_answer(example):
    queues = requests, replies = example.make_queues(1)
    actor = Child(example.ask, *queues, 0, observation_for(example, 1))
    until_stat(replies[0], "dequeues_pending", 1)
    actor.kill()
    Child(example.serve, requests, replies)
    assert Child(example.ask, *queues, 0, observation_for(example, 2)).result() == 2


@pytest.mark.slow
def test_the_program_kills_each_process_and_goes_on():
    command = [sys.executable, EXAMPLES / "inference_server.py", "--kills=6", "--steps=50"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=2 * DEADLINE)
    assert result.returncode == 0, result.stderr
    assert (result.stdout.count("killed the server"), result.stdout.count("killed actor")) == (2, 4)
    assert result.stdout.endswith(" 0 wrong answers\n")
