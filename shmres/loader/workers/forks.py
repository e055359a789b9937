"""A forked child lets go of its parent's loaders, or closing one would free nothing."""

import functools
import os
import weakref
from typing import Protocol


class Holder(Protocol):
    def let_go(self) -> None:
        """Drop this process's hold on shared memory, and leave it as it is for the others."""


_holders: "weakref.WeakSet[Holder]" = weakref.WeakSet()


def let_go_in_children(holder: Holder) -> None:
    _watch_forks()
    _holders.add(holder)


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(after_in_child=_let_go_of_all)


def _let_go_of_all() -> None:
    for holder in list(_holders):
        holder.let_go()
    _holders.clear()
