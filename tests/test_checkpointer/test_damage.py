"""A file that matches its checksum may still be wrong."""

import os
import shutil
import struct

import pytest

import shmres

torch = pytest.importorskip("torch", reason="needs PyTorch: make test TORCH=torch==2.13.0")

from fuzz.folders import records_of, with_notes, write, write_sealed  # noqa: E402

from test_checkpointer.test_one_process import restore, save  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture
def newest(folder):
    for step in (1, 2):
        save(folder, {"state": {"step": step, "x": torch.ones(3)}}, step)
    return folder / "step-2" / "rank-0.pt"


def noting(**news):
    return lambda path: write(path, with_notes(records_of(path), lambda notes: notes | news))


def with_record(name, data):
    return lambda path: write(path, records_of(path) | {name: data})


def with_a_huge_record(path):
    data = bytearray(path.read_bytes()[:-32])
    struct.pack_into("<II", data, data.index(b"PK\1\2") + 20, 2**31, 2**31)
    write_sealed(path, bytes(data))


DAMAGE = {
    "no notes": (lambda path: write(path, {"other": b""}), "has no sound shmres.json"),
    "no JSON": (with_record("shmres.json", b"{"), "has no sound shmres.json"),
    "deep JSON": (with_record("shmres.json", b"[" * 10**5), "has no sound shmres.json"),
    "no zip": (lambda path: write_sealed(path, b"xxh3-128 "), "not a zip file"),
    "a huge record": (with_a_huge_record, "lies outside the file"),
    "no ranks": (noting(ranks=0), "out of range"),
    "ranks in words": (noting(ranks="1"), "out of place"),
    "countless ranks": (noting(ranks=2**63), "rank-1.pt is missing"),
    "no generators": (noting(generators={}), "a generator is missing"),
    "another step's": (
        lambda path: shutil.copy(path.parents[1] / "step-1/rank-0.pt", path),
        "was saved as 'step-1/rank-0.pt'",
    ),
    "the user's": (lambda path: torch.save({}, path), "does not come from a Checkpointer"),
    "a pipe": (lambda path: (path.unlink(), os.mkfifo(path)), "does not come from a Checkpointer"),
}


@pytest.mark.parametrize(("harm", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_step_with_wrong_records_is_passed_over(folder, newest, harm, message):
    harm(newest)
    with pytest.warns(RuntimeWarning, match=f"in step 2, .*{message}"):
        assert restore(folder, {"state": (state := {})}) == 1
    assert state["step"] == 1


@pytest.mark.parametrize(
    "harm",
    [
        with_record("data.pkl", b"\x80\2"),
        with_record("byteorder", b"middle"),
        noting(generators=dict.fromkeys(["random", "numpy", "torch"], "")),
        noting(layouts={"state": {"['x']": {}}}),
    ],
)
def test_a_step_that_does_not_load_is_explained_and_stays(folder, newest, harm):
    harm(newest)
    with pytest.raises(shmres.FailedPreconditionError, match="nothing was changed"):
        restore(folder, {"state": (state := {})})
    assert (state, newest.exists()) == ({}, True)


def test_an_object_that_refuses_its_state_is_not_taken_for_restored(folder, newest):
    class Refusing:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            raise KeyError("other")

    with pytest.raises(shmres.FailedPreconditionError, match=r"partly restored: KeyError\('other"):
        restore(folder, {"state": Refusing()})
