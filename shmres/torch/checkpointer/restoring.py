"""Finding the newest sound step, and loading it. Ranks agree at each stage, and fail together."""

import contextlib
import functools
import pickle
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from shmres.checkpoint.files import explained
from shmres.errors import DataLossError, FailedPreconditionError, InvalidArgumentError, ShmresError
from shmres.loader.loader import Loader
from shmres.torch.checkpointer import entries, shards, trees
from shmres.torch.checkpointer.entries import Entries
from shmres.torch.checkpointer.notes import Notes
from shmres.torch.groups import gather
from shmres.workers.failures import Failure
from shmres.writer import archive
from shmres.writer.folder import Folder

T = TypeVar("T")


def on_all(folder: Folder, action: Callable[[], T], *, only_first: bool = False) -> list[T]:
    """Every rank's result. If one raises, all do."""
    try:
        with explained(f"Checkpointer: {folder.path} cannot be used"):
            outcome: Any = None if only_first and folder.rank else action()
    except Exception as error:
        gather(Failure.of(error, f"rank {folder.rank}"))
        raise
    outcomes = gather(outcome)
    for failure in outcomes:
        if isinstance(failure, Failure):
            is_ours = issubclass(kind := failure.kinds()[0], ShmresError)
            raise kind(failure.text) if is_ours else failure.error()
    return outcomes


def restore(folder: Folder, objects: Entries, allow_pickle: bool) -> int:
    damaged: dict[int, str] = {}
    for step in reversed(on_all(folder, folder.steps, only_first=True)[0]):
        if (damage := _damage(folder, step)) is None:
            break
        damaged[step] = f"in step {step}, {damage}"
    else:
        for step in on_all(folder, folder.emptied_steps, only_first=True)[0]:
            damaged[step] = f"step {step} has no files"
        if not damaged:
            return 0
        raise DataLossError(
            f"no step in {folder.path} is sound: {'; '.join(damaged.values())}. To start afresh, "
            f"move them away or use another folder"
        )
    loading = _Loading(folder, step, objects, allow_pickle)
    for stage, outcome in [
        (loading.read_and_check, "nothing was changed"),
        (loading.load_loaders, "the loaders may be partly restored"),
        (loading.load_the_rest, "the objects may be partly restored"),
    ]:
        on_all(folder, _explaining(folder, step, outcome)(stage))
    for bad, damage in damaged.items():
        message = f"{folder.path}: {damage}, so it is set aside, and step {step} is restored"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        on_all(folder, functools.partial(folder.set_aside, bad), only_first=True)
    return step


def _damage(folder: Folder, step: int) -> str | None:
    """The ranks share the files out."""

    def in_others() -> str | None:
        for rank in range(folder.rank or folder.ranks, int(first), folder.ranks):
            if (found := _ranks_or_damage(path := folder.file(step, rank))) != first:
                return found if isinstance(found, str) else f"{path.name} is of another job"
        return None

    first = on_all(folder, lambda: _ranks_or_damage(folder.file(step, 0)), only_first=True)[0]
    return first if isinstance(first, str) else next(filter(None, on_all(folder, in_others)), None)


def _ranks_or_damage(path: Path) -> int | str:
    try:
        return archive.damage(path) or Notes.read(path).ranks
    except DataLossError as error:
        return str(error)


@contextlib.contextmanager
def _explaining(folder: Folder, step: int, outcome: str) -> Iterator[None]:
    """The step is not passed over, since the fault may be this job's, such as a full GPU."""
    try:
        yield
    except ShmresError:
        raise
    except Exception as error:
        raise FailedPreconditionError(
            f"step {step} in {folder.path} matches its checksums but does not load, and {outcome}: "
            f"{error!r}. Mend that, or move the step away to go back to an earlier one"
        ) from error


class _Loading:
    def __init__(self, folder: Folder, step: int, objects: Entries, allow_pickle: bool) -> None:
        self._folder, self._step, self._objects = folder, step, objects
        self._allow_pickle = allow_pickle
        self._states: dict[str, Any] = {}
        self._own_notes: Notes | None = None
        """A new rank has none, so it keeps its own generators, and clones nobody's."""

    def read_and_check(self) -> None:
        """It changes no object."""
        first, rank = self._notes(0), self._folder.rank
        is_resized = first.ranks != self._folder.ranks
        home = 0 if is_resized else rank
        if rank < first.ranks:
            self._own_notes = self._notes(rank)
            self._own_notes.try_generators()
        notes, states = self._notes(home), self._read(home)
        if home and first.shared:
            states |= {name: one for name, one in self._read(0).items() if name in first.shared}
        if missing := [name for name in self._objects if name not in states]:
            raise InvalidArgumentError(
                f"step {self._step} in {self._folder.path} has no {missing[0]!r}, only "
                f"{list(states)}; leave that out, or use another folder"
            )
        if is_resized:
            self._check_resizing(first, states)
        for name, entry in self._objects.items():
            state = states[name]
            if layouts := notes.layouts.get(name):
                live = entries.tensors_in(self._objects)
                state = shards.as_distributed(name, state, layouts, live)
            entries.check_fit(name, entry, state, first if name in first.shared else notes)
            self._states[name] = state

    def load_loaders(self) -> None:
        """First, since only a loader can tell whether a state fits it."""
        loaders = {name: one for name, one in self._objects.items() if entries.is_loader(one)}
        entries.load(loaders, self._states)

    def load_the_rest(self) -> None:
        entries.load({name: self._objects[name] for name in self._states}, self._states)
        if self._own_notes:  # Last, since loading may draw numbers.
            self._own_notes.restore_generators()

    def _check_resizing(self, first: Notes, states: dict[str, Any]) -> None:
        """All get the first rank's states, which must then be as good as any other's."""

        def refuse(name: str, reason: str) -> None:
            raise InvalidArgumentError(
                f"{name!r} {reason}, so what {first.ranks} ranks saved does not fit "
                f"{self._folder.ranks}; run on {first.ranks}, or leave it out and save it with "
                f"torch.distributed.checkpoint"
            )

        own = {name: one for name, one in self._objects.items() if name not in first.shared}
        own = {name: one for name, one in own.items() if not isinstance(one, Loader)}
        for name, entry in own.items():
            if first.layouts.get(name) or entries.is_loader(entry):
                refuse(name, "is split over the ranks")
        for rank in range(1 + self._folder.rank, first.ranks if own else 0, self._folder.ranks):
            others = self._read(rank)
            for name in own:
                if not trees.are_equal(states[name], others.get(name)):
                    refuse(name, "differs between the ranks")

    def _notes(self, rank: int) -> Notes:
        return Notes.read(self._folder.file(self._step, rank))

    def _read(self, rank: int) -> dict[str, Any]:
        def place(storage: Any, device: str) -> Any:
            """None leaves it to torch, which puts it where it was."""
            if not device.startswith("cuda"):
                return None
            is_ours = rank == self._folder.rank and int(device[5:]) < torch.cuda.device_count()
            return None if is_ours else storage.cuda() if torch.cuda.is_available() else storage

        path = self._folder.file(self._step, rank)
        try:
            states: dict[str, Any] = torch.load(path, place, weights_only=not self._allow_pickle)
        except pickle.UnpicklingError as error:
            if self._allow_pickle:
                raise
            found = re.search(r"GLOBAL (\S+)", str(error))
            example = f", such as {found[1]}" if found else ""
            raise InvalidArgumentError(
                f"{path} holds more than tensors and plain values{example}; if you trust where it "
                f"came from, pass allow_pickle=True"
            ) from error
        return states
