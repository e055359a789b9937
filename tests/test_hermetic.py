"""The suite leaves other programs alone, and notices what its own tests leave behind."""

import os
import shutil

import pytest
from support import PYTEST, TESTS, run_pytest, run_script, run_with_small_shm, segment_paths

import shmres

# These list, count, sweep and remove all that they can see.
SLICE = [
    *(TESTS / "test_store/test_lifetime.py", TESTS / "test_contract", TESTS / "test_cli"),
    "-k",
    "test_gc_ or test_removing or (Variable and (command_line or containers or dead or persist))",
]

BYSTANDER = f"""
    import os, subprocess
    from pathlib import Path
    from shmres.store.identity import file_prefix

    def files():
        paths = Path("/dev/shm").glob(file_prefix() + "*")
        return {{path: (path.stat().st_ino, path.read_bytes()) for path in paths}}

    # It has the very names that the tests use.
    os.environ["SHMRES_CONTAINER"] = "localhost"
    live = shmres.Variable(1, shared_name="it")
    shmres.Variable(2, shared_name="kept", persist=True).detach()
    if not os.fork():
        stale = shmres.Variable(3, shared_name="dead")
        os._exit(0)
    os.wait()
    before = files()
    subprocess.run({list(map(str, PYTEST + SLICE))}, stdout=2, check=True)
    assert len(before) == 3 and files() == before
    assert (live.read(), shmres.attach("kept").read(), shmres.gc()) == (1, 2, 1)
"""


@pytest.mark.slow
def test_a_program_in_another_namespace_is_left_alone():
    run_script(BYSTANDER)


@pytest.mark.slow
def test_a_program_in_no_namespace_is_left_alone():
    """It has a /dev/shm of its own, since it would sweep the user's."""
    run_with_small_shm(BYSTANDER, env=os.environ | {"SHMRES_NAMESPACE": ""})


def test_no_namespace_is_part_of_another(monkeypatch):
    held = []
    for ending in ("", "-", "-a", "/é"):
        with monkeypatch.context() as patch:
            patch.setenv("SHMRES_NAMESPACE", os.environ["SHMRES_NAMESPACE"] + ending)
            held.append(shmres.Variable(1, shared_name="it"))
            assert (held[-1].created, len(shmres.list_resources())) == (True, 1)
    assert len(segment_paths()) == 1


@pytest.mark.slow
def test_a_process_that_outlives_its_test_fails_it(tmp_path):
    shutil.copy(TESTS / "conftest.py", tmp_path)
    (tmp_path / "test_leak.py").write_text(
        "import conftest, os, shmres\n"
        "conftest.TIME_TO_DIE = 0\n"
        "def test_leak():\n"
        "    variable, (reading, writing) = shmres.Variable(1), os.pipe()\n"
        "    if not os.fork():\n"
        "        os.close(writing), os.read(reading, 1), os._exit(0)  # It ends with pytest.\n"
    )
    with pytest.raises(AssertionError, match="a process outlived the test"):
        run_pytest(tmp_path, "-o", f"pythonpath={TESTS}")
