"""Where memory cannot be given back, as under gVisor, everything still gives the right answers."""

import pytest
from support import TESTS, run_pytest, run_script


def test_the_mock_keeps_memory_from_going_back(no_hole_punching):
    source = """
        table, keys = shmres.MutableHashTable(int, int), np.arange(100_000)
        table.insert(keys, keys), table.remove(keys)
        print(table.stats()["bytes"])
    """
    assert (
        int(run_script(source).stdout)
        < 2**20
        < int(run_script(source, env=no_hole_punching).stdout)
    )


@pytest.mark.slow
def test_every_kind_keeps_the_contract(no_hole_punching):
    run_pytest(TESTS / "test_contract", env=no_hole_punching)
