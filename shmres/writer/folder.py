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
_DRAFT, _WHOLE = (f"{kind}-{_NUMBER}-{_NUMBER}-([1-9][0-9]*)" for kind in ("draft", "whole"))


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
        return [step for (step,), path in _listed(self.path, _STEP) if _files(path)]

    def emptied_steps(self) -> list[int]:
        """Those whose folders have no rank's file."""
        return [step for (step,), path in _listed(self.path, _STEP) if not _files(path)]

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
                if not draft.exists():  # A step that was only found there may be damaged.
                    self._prune()
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    def lacks_others(self, save: Save) -> bool:
        """Of a save that this rank has added: whether it still waits for another rank's file."""
        with self._changing():
            return self._draft(save).exists()

    def withdraw(self, save: Save) -> None:
        with self._changing():
            _discard(self._draft(save))

    def recover(self) -> None:
        """Once no writer is left. What they did not complete must not mix with a new run's."""
        with self._changing():
            self._settle()
            for _, draft in _listed(self.own, _DRAFT):
                _discard(draft)
            for _, partial in _listed(self.own, rf"rank-{_NUMBER}\.partial"):
                partial.unlink()

    def set_aside(self, step: int) -> None:
        with self._changing():
            _move_aside(self.file(step, 0).parent, ".damaged")

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self.lock("steps", fcntl.LOCK_EX):
            yield

    def _draft(self, save: Save) -> Path:
        return self.own / f"draft-{save.step}-{save.repeat}-{self.ranks}"

    def _settle(self) -> None:
        """It finishes what a killed one began."""
        for (*_, ranks), draft in _listed(self.own, _DRAFT):
            if len(_files(draft)) == ranks:  # Its files may have to leave one by one.
                draft.replace(draft.with_name(draft.name.replace("draft", "whole")))
        for (step, _, ranks), whole in _listed(self.own, _WHOLE):
            self._publish(whole, step, ranks)
            for (older, *_), draft in _listed(self.own, _DRAFT):
                if older < step:  # Every rank has gone past it.
                    _discard(draft)

    def _publish(self, whole: Path, step: int, ranks: int) -> None:
        """What the user has put in its way is renamed. After a kill, the next one goes on."""
        target = self.file(step, 0).parent
        if target.is_symlink() or target.is_file():
            _move_aside(target, ".replaced")
        try:
            whole.rename(target)
        except OSError as error:  # The step is saved again, and may hold the user's files too.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            sync_folder(self.own)
            for (rank,), old in _listed(target, _FILE):
                if not _is_ours(old):
                    _move_aside(old, ".replaced")
                elif rank >= ranks:
                    old.unlink()
            for new in _files(whole):
                new.replace(target / new.name)
            sync_folder(target)
            whole.rmdir()
        sync_folder(self.path)

    def _prune(self) -> None:
        """The user's files neither go nor count."""
        if self.keep:
            steps = _listed(self.path, _STEP)
            ours = [step for step, path in steps if any(_our_files(path))]
            oldest = min(ours[-self.keep :], default=())
            for step, path in steps:
                # A link is the user's, and so is what it leads to.
                if step < oldest and not path.is_symlink():
                    _remove(path, _our_files(path))


def _listed(folder: Path, pattern: str) -> list[tuple[tuple[int, ...], Path]]:
    """The entries whose names match, by the numbers in them."""
    try:
        matches = [re.fullmatch(pattern, name) for name in os.listdir(folder)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted((tuple(map(int, one.groups())), folder / one[0]) for one in matches if one)


def _files(folder: Path) -> list[Path]:
    return [file for _, file in _listed(folder, _FILE)]


def _our_files(folder: Path) -> Iterator[Path]:
    return filter(_is_ours, _files(folder))


def _is_ours(file: Path) -> bool:
    try:
        return not file.is_symlink() and archive.is_sealed(file)
    except OSError:
        return False


def _remove(folder: Path, files: Iterable[Path]) -> None:
    """The folder stays if it holds more."""
    for file in files:
        file.unlink()
    with contextlib.suppress(OSError):
        folder.rmdir()


def _discard(draft: Path) -> None:
    if not draft.is_symlink():
        _remove(draft, _files(draft))


def _move_aside(path: Path, suffix: str) -> None:
    names = (path.with_name(path.name + suffix * n) for n in itertools.count(1))
    path.rename(next(name for name in names if not os.path.lexists(name)))
