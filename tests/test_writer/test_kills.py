"""A writer is killed before and after each call that changes the disk."""

import collections
import itertools
import os
import signal
import sys

import pytest
from support import DEADLINE, FORK, quick_and_slow

from shmres.writer import archive
from shmres.writer.folder import Folder
from shmres.writer.keeper import new_slots
from shmres.writer.process import write_the_rest

CALLS = {"write", "flush", "fsync", "mkdir", "rename", "replace", "unlink", "rmdir"}


def holding(*saves):
    """Slots with the given saves, each a step and a text."""
    slots = new_slots()
    for step, text in saves:
        with slots.filling(slots.free_slot(2), [("text", 0, len(text))], step, 0, False) as memory:
            memory[: len(text)] = text.encode()
    return slots


def write(folder, *saves):
    write_the_rest(slots := holding(*saves), folder)
    slots.close()


def write_until_killed(slots, folder, point, passed):
    def count(frame, event, function):
        if event in ("c_call", "c_return") and function.__name__ in CALLS:
            if isinstance(function.__self__, str):
                return
            if passed.total() == point:
                os.kill(os.getpid(), signal.SIGKILL)
            passed[function.__name__] += 1

    sys.setprofile(count)
    write_the_rest(slots, folder)
    sys.setprofile(None)


def texts(folder, step):
    files = sorted(folder.file(step, 0).parent.glob("rank-*"))
    assert [archive.damage(file) for file in files] == [None] * len(files)
    return [archive.read(file, "text").decode() for file in files]


# The ranks, the other rank's saves, the killed writer's, and the step that is to come of them.
CASES = {
    "one rank": (1, [], [(2, "new")], 2),
    "the same step again": (2, [(1, "new")], [(1, "new")], 1),
    "the last of two ranks": (2, [(2, "old"), (3, "new")], [(2, "old"), (3, "new")], 3),
    "a step ahead": (2, [(2, "new")], [(2, "new"), (3, "ahead")], 2),
}


def scene(path, case):
    ranks, others, saves, _ = CASES[case]
    folders = [Folder(path, rank, ranks, 1) for rank in range(ranks)]
    folders[0].make()
    for folder in folders:
        write(folder, (1, "old"))
    write(folders[-1], *others)
    return folders[0], holding(*saves)


@pytest.mark.parametrize("case", quick_and_slow(list(CASES)[:1], list(CASES)[1:]))
@pytest.mark.parametrize("is_replaced", quick_and_slow([False], [True]))
def test_a_step_is_whole_whenever_its_writer_dies(case, is_replaced, tmp_path):
    ranks, *_, new_step = CASES[case]
    outcomes = set()
    for point in itertools.count():
        folder, slots = scene(tmp_path / str(point), case)
        arguments = slots, folder, point, collections.Counter()
        (writer := FORK.Process(target=write_until_killed, args=arguments)).start()
        writer.join(DEADLINE)
        assert writer.exitcode in (0, -signal.SIGKILL)
        assert len(texts(folder, folder.steps()[-1])) == ranks  # as `torch.load` would find it
        if is_replaced:
            write_the_rest(slots, folder)
        slots.close()
        folder.recover()
        outcomes.add((step := folder.steps()[-1], *texts(folder, step)))
        assert [path.name for path in folder.own.iterdir()] == ["steps.lock"]
        for rank in range(ranks):
            write(folder._replace(rank=rank), (9, "later"))
        assert sorted(os.listdir(folder.path)) == [".shmres", "step-9"]
        if writer.exitcode == 0:
            break
    old, new = (1, *["old"] * ranks), (new_step, *["new"] * ranks)
    assert outcomes == ({new} if is_replaced else {old, new})


def test_the_kills_come_at_every_kind_of_call(tmp_path):
    folder, slots = scene(tmp_path, "one rank")
    write_until_killed(slots, folder, None, passed := collections.Counter())
    slots.close()
    assert passed.keys() == CALLS


def test_the_files_of_two_runs_never_make_a_step(tmp_path):
    first, second = (Folder(tmp_path, rank, 2, None) for rank in range(2))
    first.make()
    write(first, (1, "one run"))
    first.recover()
    write(second, (1, "the next"))
    assert first.steps() == []


def test_a_step_saved_again_by_fewer_ranks_keeps_only_their_files(tmp_path):
    (alone := Folder(tmp_path, 0, 1, None)).make()
    for rank in range(2):
        write(Folder(tmp_path, rank, 2, None), (1, "old"))
    write(alone, (1, "new"))
    assert texts(alone, 1) == ["new"]


def test_every_flipped_bit_and_every_cut_is_noticed(tmp_path):
    archive.write(path := tmp_path / "file", [("text", memoryview(b"some text"))])
    whole = path.read_bytes()
    assert archive.damage(path) is None
    with open(path, "r+b", buffering=0) as file:
        for at, bit in itertools.product(range(len(whole)), range(8)):
            os.pwrite(file.fileno(), bytes([whole[at] ^ 1 << bit]), at)
            assert archive.damage(path)
            os.pwrite(file.fileno(), whole[at : at + 1], at)
        for size in reversed(range(len(whole))):
            file.truncate(size)
            assert archive.damage(path)
