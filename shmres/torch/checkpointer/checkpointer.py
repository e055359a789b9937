"""Checkpointer: saves that cost the trainer one copy, and outlive it."""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from shmres.checkpoint.files import FilePath, explained
from shmres.errors import FailedPreconditionError, InvalidArgumentError
from shmres.store import arguments
from shmres.torch.checkpointer import entries, restoring, shards
from shmres.torch.checkpointer.deferring import signals_deferred
from shmres.torch.checkpointer.notes import Notes, name_in_folder, saved_generators
from shmres.torch.checkpointer.restoring import on_all
from shmres.torch.checkpointer.snapshot import Snapshot
from shmres.torch.groups import rank_in_group
from shmres.workers import lifetimes
from shmres.writer.folder import Folder
from shmres.writer.keeper import Keeper, await_writers, claim

_LABEL = "Checkpointer"

_latest: "weakref.WeakValueDictionary[Path, Keeper]" = weakref.WeakValueDictionary()


class Checkpointer:
    """Saves objects and the global generators into shared memory, and from there to a folder.

    >>> import torch
    >>> from shmres.torch import Checkpointer
    >>> model = torch.nn.Linear(2, 2)
    >>> with Checkpointer("run", {"model": model}) as checkpoints:
    ...     checkpoints.save(checkpoints.restore() + 1)
    >>> list(torch.load("run/step-1/rank-0.pt")["model"])
    ['weight', 'bias']

    The objects have `state_dict()` and `load_state_dict()`, or are dicts, which are restored in
    place. The newest `keep` steps stay on disk, or all if it is None. Every rank makes the same
    calls. An earlier Checkpointer of this process on the same folder is closed.
    """

    def __init__(self, folder: FilePath, objects: Mapping[str, Any], keep: int | None = 3) -> None:
        self._objects = entries.checked(objects)
        keep = None if keep is None else arguments.integer(_LABEL, "keep", keep, 1)
        try:
            path = Path(os.path.realpath(os.fsdecode(folder)))
        except (TypeError, ValueError):
            raise InvalidArgumentError(f"{_LABEL}: its folder cannot be {folder!r}") from None
        if path.name.startswith("step-") and (path.parent / ".shmres").is_dir():
            raise InvalidArgumentError(
                f"{_LABEL}: {path} is one step, so give the folder above it; to go back to that "
                f"step, move the later ones away"
            )
        self._folder = Folder(path, *rank_in_group(), keep)
        self._lock = threading.RLock()
        self._step, self._repeat = -1, 0
        """Of the last call of `save`, even one that failed, so that ranks count alike."""
        with contextlib.ExitStack() as claimed:
            on_all(self._folder, lambda: _latest[path].close() if path in _latest else None)

            def take_over() -> int:
                claimed.enter_context(claim(self._folder))
                return max(self._folder.steps(), default=-1) + 1  # unless that one is restored

            self._least_step = on_all(self._folder, take_over, only_first=True)[0]
            on_all(self._folder, self._start)

    def save(self, step: int, *, disk: bool = True) -> None:
        """Copy the states. Once it has returned, the step survives the trainer's death.

        With `disk=False` it is written only if it is the last when the trainer ends.
        """
        step = arguments.integer(_LABEL, "step", step, 0, 2**62)
        disk = arguments.boolean(_LABEL, "disk", disk)
        slots, kept = self._keeper.slots, min(self._folder.ranks, 2)
        with self._lock:
            while True:
                self._keeper.wait_until(lambda: slots.free_slot(kept) is not None)
                with signals_deferred():
                    self._check_open()
                    if (slot := slots.free_slot(kept)) is not None:  # A handler may have taken it.
                        self._copy(slot, step, disk)
                        break
            self._keeper.raise_failure()

    def restore(self, *, allow_pickle: bool = False) -> int:
        """Load the newest sound step, and return it; or 0, if the folder has none at all."""
        allow_pickle = arguments.boolean(_LABEL, "allow_pickle", allow_pickle)
        with self._lock:
            self._check_open()
            for last in self._keeper.slots.saves()[-1:]:
                self._keeper.slots.want(last)
            self.wait()
            self._least_step = restoring.restore(self._folder, self._objects, allow_pickle)
            return self._least_step

    def wait(self) -> None:
        """Return once every step that was saved with `disk=True` is synced, on every rank."""

        def wait_here() -> None:
            slots = self._keeper.slots
            self._keeper.wait_until(lambda: not any(save.is_owed for save in slots.saves()))
            self._keeper.raise_failure()

        with self._lock:
            self._check_open()
            on_all(self._folder, wait_here)

    def close(self) -> None:
        """Write the last save too, end the writer, and free the memory. It may be repeated."""
        with self._lock:
            if not self._keeper.is_open:
                return
            self._keeper.close()
            self._keeper.raise_failure()
            # After an exception, the other ranks may be waiting for this one.
            if self._folder.ranks > 1 and sys.exception() is None:
                await_writers(self._folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{_LABEL} of {list(self._objects)} in {self._folder.path}>"

    def _start(self) -> None:
        with lifetimes.holding_off_exit():
            self._keeper = _latest[self._folder.path] = Keeper(self._folder)
            lifetimes.enrol(self._keeper)
            lifetimes.end_with(self, self._keeper)

    def _check_open(self) -> None:
        if not self._keeper.is_open or self._keeper.is_ending:
            raise FailedPreconditionError(
                f"{self!r} was closed, or replaced by a later one, or belongs to the process that "
                f"this one was forked from; make a new one"
            )

    def _copy(self, slot: int, step: int, disk: bool) -> None:
        if step < self._least_step:
            raise FailedPreconditionError(
                f"step {step} is below step {self._least_step}, the first that would replace "
                f"nothing newer in {self._folder.path}; go on from what restore() returns, or use "
                f"another folder"
            )
        self._step, self._repeat = step, self._repeat + 1 if step == self._step else 0
        snapshot = self._snapshot(step)
        filling = self._keeper.slots.filling(slot, snapshot.index, step, self._repeat, disk)
        with explained(f"step {step} could not be copied to shared memory"), filling as memory:
            snapshot.copy_to(memory)
        self._least_step = step
        if disk:
            self._keeper.ring()

    def _snapshot(self, step: int) -> Snapshot:
        states, layouts, shapes = {}, {}, {}
        shared = entries.same_on_all(self._objects)
        for name, entry in self._objects.items():
            if self._folder.rank == 0 or name not in shared:
                states[name], layouts[name] = shards.as_local(entries.state_of(entry))
                shapes[name] = entries.parameter_shapes(entry)
        notes = Notes(
            ranks=self._folder.ranks,
            shared=shared,
            layouts=layouts,
            parameter_shapes=shapes,
            generators=saved_generators(),
            optimizers=entries.optimizer_classes(self._objects),
            saved_as=name_in_folder(self._folder.file(step, self._folder.rank)),
        )
        return Snapshot(states, notes.as_records())
