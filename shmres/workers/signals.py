"""A scheduler signals every process of a job. The parent decides, and may want to save first."""

import functools
import os
import signal

_ALWAYS = signal.SIGINT, signal.SIGTERM
# A process brings these on itself, so a handler that it has inherited is meant for it too.
_ITS_OWN = {signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF, signal.SIGCHLD, signal.SIGPIPE}
_ITS_OWN |= {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
_OTHERS = [number for number in signal.valid_signals() if number not in {*_ALWAYS, *_ITS_OWN}]


def handled_here() -> tuple[int, ...]:
    return tuple(int(number) for number in _OTHERS if callable(signal.getsignal(number)))


def leave_to_the_parent(handled: tuple[int, ...]) -> None:
    """The processes that this one starts heed them again."""
    signal.set_wakeup_fd(-1)  # or the parent's event loop would hear of them twice
    for number in (numbers := (*_ALWAYS, *handled)):
        signal.signal(number, ignore)
    os.register_at_fork(after_in_child=functools.partial(_heed, numbers))


def ignore(*_: object) -> None:
    """Not SIG_IGN, which programs that the worker runs would inherit."""


def _heed(numbers: tuple[int, ...]) -> None:
    for number in numbers:
        if signal.getsignal(number) is ignore:
            signal.signal(number, signal.SIG_DFL)
