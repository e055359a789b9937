"""Every kind can be described, listed, saved and restored."""

import json
import os

import pytest
from click.testing import CliRunner
from support import segment_paths

import shmres
from shmres.cli import main


def command(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_stats_are_plain_data(kind, container):
    resource = kind.make()
    kind.mark(resource, 7)
    (path,) = segment_paths()
    common = {"kind": kind.cls.__name__, "container": container, "shared_name": "it"}
    common |= {"persist": False, "bytes": path.stat().st_blocks * 512}
    assert json.loads(json.dumps(resource.stats())).items() > common.items()
    assert f"{kind.cls.__name__} 'it'" in repr(resource)


def test_the_command_line_shows_and_removes_it(kind):
    resource = kind.make()
    kind.mark(resource, 7)
    (listing,) = json.loads(command("ls", "--json"))
    expected = {"name": "it", "kind": kind.cls.__name__, "state": "live", "problem": None}
    assert listing.items() >= (expected | {"pids": [os.getpid()]}).items()
    assert listing["stats"]
    assert listing["stats"].items() <= json.loads(json.dumps(resource.stats())).items()
    assert json.loads(command("inspect", "it", "--json")) == listing
    for arguments in (["ls"], ["inspect", "it"]):
        assert kind.cls.__name__ in command(*arguments)
    assert kind.mark_of(resource) == 7
    command("rm", "it")
    with pytest.raises(shmres.NotFoundError):
        resource.stats()


@pytest.mark.parametrize("number", [0, 7], ids=["new", "used"])
def test_a_checkpoint_gives_a_copy_that_goes_its_own_way(kind_with_data, number, tmp_path):
    kind = kind_with_data
    original = kind.make()
    if number:
        kind.mark(original, number)
    shmres.save(tmp_path / "file", {"key": original})
    copy = shmres.restore(tmp_path / "file", container="other", **kind.restore_options)["key"]
    assert (type(copy), copy.shared_name, kind.mark_of(copy)) == (kind.cls, "it", number)
    if not number:
        kind.mark(copy, 9)
    assert (kind.mark_of(copy), kind.mark_of(original)) == (number or 9, number)


def test_a_rerun_finds_what_was_restored_with_its_usual_constructor(kind_with_data, tmp_path):
    kind = kind_with_data
    with kind.make() as original:
        kind.mark(original, 7)
        shmres.save(tmp_path / "file", [original])
        with pytest.raises(shmres.AlreadyExistsError, match="'it'"):
            shmres.restore(tmp_path / "file", **kind.restore_options)
    shmres.restore(tmp_path / "file", persist=True, **kind.restore_options)["it"].detach()
    resource = kind.make()
    assert (resource.created, kind.mark_of(resource)) == (False, 7)
