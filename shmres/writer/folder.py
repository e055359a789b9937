"""A folder of steps. Files gather in a draft, which becomes `step-N` once it has every rank's."""

import contextlib
import errno
import fcntl
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from shmres.checkpoint.files import sync_folder
from shmres.writer import archive
from shmres.writer.slots import Save

_NUMBER = "(0|[1-9][0-9]*)"
_STEP, _FILE = f"step-{_NUMBER}", rf"rank-{_NUMBER}\.pt"
_DRAFT, _WHOLE = (f"{kind}-{_NUMBER}-{_NUMBER}-{_NUMBER}" for kind in ("draft", "whole"))


class Folder(NamedTuple):
    """As one rank sees it."""

    path: Path
    rank: int
    ranks: int
    keep: int | None

    @property
    def own(self) -> Path:
        """Where the locks are, and all that is unfinished."""
        return self.path / ".shmres"

    def steps(self) -> list[int]:
        """The oldest first."""
        return [step for (step,), path in _listed(self.path, _STEP) if _listed(path, _FILE)]

    def emptied_steps(self) -> list[int]:
        """Those whose folders have no rank's file."""
        return [step for (step,), path in _listed(self.path, _STEP) if not _listed(path, _FILE)]

    def file(self, step: int, rank: int) -> Path:
        return self.path / f"step-{step}" / f"rank-{rank}.pt"

    def make(self) -> None:
        missing = [path for path in (self.own, *self.own.parents) if not path.exists()]
        self.own.mkdir(parents=True, exist_ok=True)
        for path in missing:
            sync_folder(path.parent)

    def lock(self, name: str, how: int) -> BinaryIO:
        """It is held until every process has closed the file."""
        with contextlib.ExitStack() as undo:
            file = undo.enter_context(open(self.own / f"{name}.lock", "a+b", buffering=0))
            fcntl.flock(file, how)
            undo.pop_all()
        return file

    # Writing.

    def add(self, save: Save, records: Iterable[tuple[str, memoryview]]) -> None:
        partial, draft = self.own / f"rank-{self.rank}.partial", self._draft(save)
        try:
            archive.write(partial, records)
            with self._changing():
                self._settle()
                draft.mkdir(exist_ok=True)
                # Commit, if it is the last file. Killed before: the earlier steps stand.
                # After: whoever comes next makes a step of the draft.
                partial.replace(draft / f"rank-{self.rank}.pt")
                sync_folder(draft)
                self._settle()
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    def lacks_others(self, save: Save) -> bool:
        """Of a save that this rank has added: whether it still waits for another rank's file."""
        with self._changing():
            return self._draft(save).exists()

    def withdraw(self, save: Save) -> None:
        with self._changing():
            _remove(self._draft(save))

    def recover(self) -> None:
        """Once no writer is left. What they did not complete must not mix with a new run's."""
        with self._changing():
            self._settle()
            for _, draft in _listed(self.own, _DRAFT):
                _remove(draft)
            for _, partial in _listed(self.own, rf"rank-{_NUMBER}\.partial"):
                partial.unlink()

    def set_aside(self, step: int) -> None:
        names = (self.path / (f"step-{step}" + ".damaged" * n) for n in itertools.count(1))
        with self._changing():
            self.file(step, 0).parent.rename(next(name for name in names if not name.exists()))

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self.lock("steps", fcntl.LOCK_EX):
            yield

    def _draft(self, save: Save) -> Path:
        return self.own / f"draft-{save.step}-{save.repeat}-{self.ranks}"

    def _settle(self) -> None:
        """It finishes what a killed one began."""
        for (*_, ranks), draft in _listed(self.own, _DRAFT):
            if len(_listed(draft, _FILE)) == ranks:  # Its files may have to leave one by one.
                draft.replace(draft.with_name(draft.name.replace("draft", "whole")))
        for (step, _, ranks), whole in _listed(self.own, _WHOLE):
            self._publish(whole, step, ranks)
            for (older, *_), draft in _listed(self.own, _DRAFT):
                if older < step:  # Every rank has gone past it.
                    _remove(draft)
            self._prune()

    def _publish(self, whole: Path, step: int, ranks: int) -> None:
        target = self.file(step, 0).parent
        try:
            whole.rename(target)
        except OSError as error:  # The step is saved again, and may hold the user's files too.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            sync_folder(self.own)
            for (rank,), old in _listed(target, _FILE):
                if rank >= ranks:
                    old.unlink()
            for _, new in _listed(whole, _FILE):
                new.replace(target / new.name)
            sync_folder(target)
            whole.rmdir()
        sync_folder(self.path)

    def _prune(self) -> None:
        """Only after a new step, since one that was found there may be damaged."""
        if self.keep:
            oldest = min(self.steps()[-self.keep :], default=0)
            for (step,), path in _listed(self.path, _STEP):
                if step < oldest:
                    _remove(path)


def _listed(folder: Path, pattern: str) -> list[tuple[tuple[int, ...], Path]]:
    """The entries whose names match, by the numbers in them."""
    try:
        matches = [re.fullmatch(pattern, name) for name in os.listdir(folder)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted((tuple(map(int, one.groups())), folder / one[0]) for one in matches if one)


def _remove(folder: Path) -> None:
    """Only the ranks' files. A link is the user's, and so is what it leads to."""
    if not folder.is_symlink():
        for _, file in _listed(folder, _FILE):
            file.unlink()
        with contextlib.suppress(OSError):
            folder.rmdir()
