"""Nothing of the user's is lost, and no step is given up for a damaged one."""

import os
import shutil

import pytest

from shmres.writer.folder import Folder
from test_writer.test_kills import texts, write


@pytest.fixture
def folder(tmp_path):
    (folder := Folder(tmp_path / "run", 0, 1, 1)).make()
    return folder


def put(path):
    path.parent.mkdir(exist_ok=True)
    path.write_text("theirs")
    return path


@pytest.mark.parametrize("name", ["step-0/rank-0.pt", "step-1/rank-1.pt", "step-9/rank-0.pt"])
def test_a_users_file_with_a_name_like_ours_is_neither_pruned_nor_counted(folder, name):
    write(folder, (1, "old"))
    theirs = put(folder.path / name)
    write(folder, (2, "new"))
    assert (theirs.read_text(), texts(folder, 2)) == ("theirs", ["new"])
    assert not folder.file(1, 0).exists()


@pytest.mark.parametrize("name", ["step-1", "step-1/rank-0.pt", "step-1/rank-1.pt"])
def test_a_users_file_in_the_way_of_a_step_is_renamed(folder, name):
    put(folder.path / name)
    write(folder, (1, "new"))
    assert folder.file(1, 0).exists()
    assert (folder.path / f"{name}.replaced").read_text() == "theirs"


def test_a_linked_step_is_saved_again_without_a_change_to_its_source(folder, tmp_path):
    (source := folder._replace(path=tmp_path / "source")).make()
    write(source, (1, "old"))
    (folder.path / "step-1").symlink_to(source.path / "step-1")
    write(folder, (1, "new"))
    assert (texts(source, 1), texts(folder, 1)) == (["old"], ["new"])


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_what_is_no_file_does_not_stop_the_pruning(folder, make):
    write(folder, (1, "old"))
    make(folder.file(1, 1))
    write(folder, (2, "new"))
    assert os.listdir(folder.path / "step-1") == ["rank-1.pt"]


@pytest.mark.parametrize("name", ["draft-1-0-0", "draft-2-0-1", "whole-2-0-1"])
def test_what_a_dead_job_left_costs_no_sound_step(folder, name):
    write(folder, (1, "old"))
    (left := folder.own / name).mkdir()
    if name.endswith("1"):
        shutil.copy(folder.file(1, 0), left)
        with open(left / "rank-0.pt", "r+b") as file:
            file.write(b"damage")
    folder.recover()
    assert texts(folder, 1) == ["old"]
