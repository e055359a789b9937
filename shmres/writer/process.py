"""A writer's life. All that it knows is in the slots and the folder, so another can take over."""

import contextlib
import os
import select
import signal
import sys
from pathlib import Path
from typing import Any

from shmres.errors import ShmresError
from shmres.store.segment_file import sweep
from shmres.workers import signals
from shmres.workers.processes import Process
from shmres.writer.board import WriterBoard
from shmres.writer.folder import Folder
from shmres.writer.slots import ERRNO, HAS_ENDED, IS_ENDING, TRIED, Save, Slots

_POLL = 0.05  # seconds between looks at the trainer, whose forks may keep any pipe open


def run(path: str, rank: int, ranks: int, keep: int | None, **given: Any) -> None:
    signals.leave_to_the_parent((signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, *given["signals"]))
    with contextlib.suppress(OSError):  # When woken, it does not take the trainer's core.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    folder, slots, board = Folder(Path(path), rank, ranks, keep), Slots(given["files"]), None
    with contextlib.suppress(ShmresError, OSError):  # A full /dev/shm must cost no step.
        sweep()
        board = WriterBoard(0, folder=path, rank=rank)
    trainer = Process(given["trainer"])
    while trainer.is_alive() and not slots.cells[IS_ENDING]:
        if board and (saves := slots.saves()):
            synced = max((save.step for save in saves if save.is_synced), default=None)
            board.show(saves[-1].step, synced, slots.bytes_used())
        if write_next(slots, folder) or not select.select([given["bell"]], [], [], _POLL)[0]:
            continue
        if not os.read(given["bell"], 4096):  # After an `exec`, the trainer's pid lives on.
            break
    write_the_rest(slots, folder)
    if (saves := slots.saves()) and not saves[-1].is_synced:  # There may be no call to raise it.
        reason = os.strerror(slots.cells[ERRNO])
        with contextlib.suppress(OSError):
            print(f"shmres: step {saves[-1].step} is not in {path}: {reason}", file=sys.stderr)
    slots.cells[HAS_ENDED] = 1  # Its exit code is lost on a trainer that ignores SIGCHLD.
    if not trainer.is_alive():
        sweep()


def write_next(slots: Slots, folder: Folder) -> bool:
    """False if none is owed."""
    for save in slots.saves():
        if save.is_owed:
            _write(slots, folder, save)
            slots.cells[TRIED] = save.number
            return True
    return False


def write_the_rest(slots: Slots, folder: Folder) -> None:
    """Once the trainer has ended."""
    while write_next(slots, folder):
        pass
    if not (saves := slots.saves()):
        return
    is_synced = _write(slots, folder, saves[-1])
    # Another rank may have died a step behind.
    if folder.ranks > 1 and saves[:-1] and (not is_synced or folder.lacks_others(saves[-1])):
        _write(slots, folder, saves[-2])
        if is_synced and not folder.lacks_others(saves[-1]):
            folder.withdraw(saves[-2])


def _write(slots: Slots, folder: Folder, save: Save) -> bool:
    if not save.is_synced:
        try:
            folder.add(save, slots.records(save))
        except OSError as error:
            slots.note_failure(save, error)
            return False
        slots.note_synced(save)  # Killed before: the next writer writes the same file again.
    return True
