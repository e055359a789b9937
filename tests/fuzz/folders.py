"""A Checkpointer's folder, with its names and records damaged under checksums that are right.

A writer takes far longer to start than an input does, so this process does its work.
"""

import copy
import json
import os
import random
import re
import shutil
import zipfile
from pathlib import Path

import torch
import xxhash

import shmres
from shmres.loader import generators
from shmres.torch import Checkpointer, DataLoader
from shmres.torch.checkpointer import restoring, trees
from shmres.writer import archive, keeper
from shmres.writer.folder import Folder
from shmres.writer.slots import Save

SAVED = Path(__file__).parents[1] / "saved"
RUN, NOTES = Path("run"), "shmres.json"
STEPS = ["step-0", "step-1", "step-2", "step-3", "step-02", "step-2.damaged", f"step-{2**64}"]
STEPS += [f".shmres/{kind}-2-0-{ranks}" for kind in ("draft", "whole") for ranks in range(3)]
STEPS += [".shmres/draft-9-0-1", ".shmres/whole-9-0-1", ".shmres/rank-0.partial"]
PATHS = [*STEPS, *(f"{step}/rank-{rank}.pt" for step in STEPS for rank in range(3))]
THEIRS = b"a file of the user's"


def objects(step=0):
    """Those of each step differ in all their parts."""
    torch.manual_seed(step), random.seed(step)
    model, loader = torch.nn.Linear(2, 1), DataLoader(range(9), seed=0)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    for _, batch in zip(range(step), loader, strict=False):
        model(batch * torch.ones(2)).backward(), optimizer.step()
    return {"model": model, "optimizer": optimizer, "log": {"step": step}, "loader": loader}


def contents(parts):
    states = {name: parts[name].state_dict() for name in parts.keys() & {"model", "optimizer"}}
    delivered = parts["loader"].stats()["delivered"] if "loader" in parts else None
    return copy.deepcopy(states | {"log": parts["log"], "delivered": delivered})


def records_of(path):
    with zipfile.ZipFile(path) as file:
        return {name.partition("/")[2]: file.read(name) for name in file.namelist()}


def with_notes(records, change):
    notes = change(json.loads(records[NOTES]))
    return records | {NOTES: json.dumps(notes, default=repr, skipkeys=True).encode()}


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    archive.write(path, [(name, memoryview(data)) for name, data in records.items()])


def write_sealed(path, data):
    """Any bytes, in place of all that comes before a checksum."""
    path.write_bytes(data + xxhash.xxh3_128_hexdigest(data + b"0" * 32).encode())


def seeds():
    """Each has the records of its files, the names to restore, and each step's contents."""
    alone, two_ranks, steps = {}, {}, {}
    for step in (1, 2):
        with Checkpointer("seed", parts := objects(step)) as checkpoints:
            checkpoints.save(step)
        steps[step], name = contents(parts), f"step-{step}/rank-0.pt"
        alone[name] = records_of(Path("seed", name))
        for path in (name, f"step-{step}/rank-1.pt"):
            news = {"ranks": 2, "shared": ["model", "optimizer"], "saved_as": path}
            two_ranks[path] = with_notes(alone[name], lambda notes, news=news: notes | news)
    unfinished = {
        name.replace("step-2", ".shmres/draft-2-0-2"): one for name, one in two_ranks.items()
    }
    sample = {"step-2/rank-0.pt": records_of(SAVED / "checkpointer_1/step-7/rank-0.pt")}
    made = [(files, list(parts), steps) for files in (alone, two_ranks, unfinished)]
    return [*made, (sample, ["model", "optimizer", "log"], None)]


def folder(seed, script):
    """It counts as accepted if the newest step is restored."""
    files, names, steps = seed
    try:
        are_states_whole = _make(dict(files), script)
        theirs, parts = _their_files(), objects()
        step = _restore(parts := {name: parts[name] for name in names})
        if step and steps and are_states_whole:
            assert trees.are_equal(contents(parts), steps[step]), "it is not the step that it says"
        if step is not None:
            _go_on(step)
        assert _their_files() >= theirs, "a file of the user's is lost"
        return step == 2
    finally:
        shutil.rmtree(RUN)


def _restore(parts):
    """The step, or None if it is refused."""
    folder = Folder(RUN, 0, 1, None)
    before = contents(parts), generators.save(generators.the_globals())
    try:
        restoring.on_all(folder, lambda: keeper.claim(folder).close())
        step = restoring.restore(folder, parts, allow_pickle=False)
    except shmres.ShmresError as error:
        if re.search("partly restored|^Loader", str(error)):
            return None
        step = None
    if step is None or not folder.file(step, 0).exists():
        after = contents(parts), generators.save(generators.the_globals())
        assert trees.are_equal(before, after), "something changed, though nothing was restored"
    return step


def _go_on(step):
    """The next save must stand, and prune nothing but ours."""
    folder = Folder(RUN, 0, 1, 1)
    try:
        folder.add(Save(1, 0, step + 1, 0, True, False), [("text", memoryview(b"next"))])
    except OSError:  # A writer hands it to the trainer.
        return
    assert archive.read(folder.file(step + 1, 0), "text") == b"next"


def _their_files():
    """How many there are in the steps."""
    paths = [Path(top, name) for top, _, names in os.walk(RUN) for name in names]
    files = [path for path in paths if ".shmres" not in path.parts and path.is_file()]
    return sum(not path.is_symlink() and path.read_bytes() == THEIRS for path in files)


def _make(files, script):
    """False if a state itself may have been changed, which only its checksum could tell."""
    are_states_whole, part = True, "notes"
    while script and (part := script.choose(["notes"] * 3 + ["record", "zip", "names"])) == "notes":
        name = script.choose(list(files)[::-1])
        files[name] = with_notes(files[name], script.changed_value)
    name = script.choose(list(files)[::-1])
    if part == "record":
        record = script.choose(["data.pkl"] * 5 + list(files[name]))
        files[name] = files[name] | {record: script.changed_bytes(files[name][record])}
        are_states_whole = record == NOTES
    for path, records in files.items():
        write(RUN / path, records)
    if part == "zip":
        data = (RUN / name).read_bytes()[:-32]
        start = data.index(b"PK\1\2")  # of its directory
        write_sealed(RUN / name, data[:start] + script.changed_bytes(data[start:]))
        are_states_whole = False
    while script:
        _change_a_name(script)
    return are_states_whole


def _change_a_name(script):
    present = [RUN / path for path in PATHS if os.path.lexists(RUN / path)]
    old, new = script.choose(present or [RUN / PATHS[0]]), RUN / script.choose(PATHS)
    how = script.choose(["move", "copy", "link", "remove", "theirs", "folder", "pipe"])
    if new in (old, *old.parents) or old in new.parents or new.parent.is_symlink():
        return
    try:
        new.parent.mkdir(parents=True, exist_ok=True)
        _remove(old if how == "remove" else new)
        match how:
            case "move":
                old.rename(new)
            case "copy":
                (shutil.copytree if old.is_dir() else shutil.copyfile)(old, new)
            case "link":
                new.symlink_to(old.absolute())
            case "theirs":
                new.write_bytes(THEIRS)
            case "folder":
                new.mkdir()
            case "pipe":
                os.mkfifo(new)
    except OSError:  # An earlier change is in the way.
        pass


def _remove(path):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
