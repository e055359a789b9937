"""Holding back Python's signal handlers, so that one that saves never finds a save half made."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_NUMBERS = tuple(signal.valid_signals())


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """A mask would not do: another thread would take the signal, and its handler still run here."""
    is_main = threading.current_thread() is threading.main_thread()
    found = {number: signal.getsignal(number) for number in _NUMBERS if is_main}
    handlers = {number: one for number, one in found.items() if callable(one)}
    with contextlib.ExitStack() as afterwards, contextlib.ExitStack() as undo:

        def defer(number: Any, frame: Any) -> None:
            afterwards.callback(handlers[number], number, frame)

        for number, handler in handlers.items():
            undo.callback(signal.signal, number, handler)
            signal.signal(number, defer)
        yield
