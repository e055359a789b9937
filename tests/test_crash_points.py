"""A kill before and after every store, in every operation, and in repair. See crash/walk.py."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from all_scenarios import FURTHER, SCENARIOS

import shmres

TESTS = Path(__file__).parent

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="crash points use x86's single-step flag"
)


@pytest.fixture
def walk(c_library, tmp_path):
    library = c_library("crash/crash_points.c")

    def walk(*arguments, **environment):
        # A string instruction would trap once for each byte.
        tunables = f"glibc.cpu.x86_rep_movsb_threshold={2**30}"
        return subprocess.run(
            [sys.executable, TESTS / "crash/walk.py", *arguments],
            env=os.environ | {"LD_PRELOAD": library, "GLIBC_TUNABLES": tunables} | environment,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    return walk


def assert_passes(result):
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 0
    print(f"{int(result.stdout)} kills")


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_killed_operation_happened_wholly_or_not_at_all(name, walk):
    assert_passes(walk(name))


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", [name for name in SCENARIOS if name not in FURTHER])
def test_repair_can_be_killed_too(name, walk):
    assert_passes(walk(name, "--repairs"))


UNDO_ROW = (
    "            memcpy(value + undo.rows_offset + entry[0] * undo.row_bytes, entry + 1, "
    "undo.row_bytes)\n"
)
STRIKE_OFF = "            commit64(&undo.count, undo.count - 1)\n"
SABOTAGE = {
    "a half-done swap is not finished": (
        "queue/repair.pyx",
        "commit32(place, shared.outlet.displaced)",
        "pass",
        ["dequeue_many-shuffled-small"],
    ),
    "the dead keep their claims": (
        "queue/repair.pyx",
        "    drop_dead_tickets(queue)\n",
        "",
        ["enqueue-large"],
    ),
    "a queue's abandoned growth is kept": (
        "queue/repair.pyx",
        "    release_cells(&queue.cells, <Segment>queue.segment, shared.cell_count)\n",
        "",
        ["growth-fifo"],
    ),
    "a queue's abandoned shrinking keeps its memory": (
        "queue/repair.pyx",
        "    release_cells(&queue.cells, <Segment>queue.segment, shared.cell_count)\n",
        "",
        ["shrinking"],
    ),
    "a producer's end is counted twice": (
        "queue/state.pyx",
        "endings[ticket.ending], ticket.ordinal)",
        "endings[ticket.ending], shared.endings[ticket.ending] + 1)",
        ["producer-finishing"],
    ),
    "a table's abandoned extent is kept": (
        "table/state.pyx",
        "    release_all_but(table, extent)\n",
        "",
        ["insert-int-growing"],
    ),
    "a half-done exchange of a replay buffer's cells is not finished": (
        "replay/repair.pyx",
        "commit32(&shared.spares[number].cell, shared.displaced)",
        "pass",
        ["replay_add-large"],
    ),
    "a killed writer's blocks are kept in a cache": (
        "cache/repair.pyx",
        "        free_orphans(cache, &census)\n",
        "        pass\n",
        ["cache_evicting"],
    ),
    "a barrier's verdict is told to only some": (
        "sync/steps.pyx",
        "        tell_verdict(<Job*>call)\n",
        "        pass\n",
        ["barrier_with_waiters-abort"],
    ),
    "the undo log stops short": (
        "variable/state.pyx",
        "while undo.count: ",
        "while undo.count > 1: ",
        ["variable-scatter_add-copying"],
    ),
    "a row is struck off the log before it is put back": (
        "variable/state.pyx",
        UNDO_ROW + STRIKE_OFF,
        STRIKE_OFF + UNDO_ROW,
        ["variable-scatter_add-copying", "--repairs"],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", SABOTAGE)
def test_a_broken_repair_is_caught(fault, walk, tmp_path):
    name, right, wrong, arguments = SABOTAGE[fault]
    copy, sources = tmp_path / "broken", TESTS.parent / "shmres/_core"
    shutil.copytree(Path(shmres.__file__).parent, copy / "shmres")
    for file in copy.glob("shmres/_core/*/*.pyx"):
        file.unlink()  # so that only the broken one is built
    source = (sources / name).read_text()
    assert source.count(right) == 1
    (copy / "shmres/_core" / name).write_text(source.replace(right, wrong))
    build = [sys.executable, TESTS.parent / "setup.py", "build_ext", "--inplace"]
    quickly = os.environ | {"CFLAGS": "-O0"}
    subprocess.run(build, cwd=copy, env=quickly, check=True, capture_output=True)
    result = walk(*arguments, PYTHONPATH=copy)
    assert result.returncode == 1
    assert "Killed at point" in result.stderr
