"""How tasks and results are pickled: as multiprocessing would, and by cloudpickle if it cannot."""

import functools
import io
import pickle
import types
from collections.abc import Callable
from typing import Any

from shmres import importing
from shmres._core.elements.plain import dumps_plain
from shmres.store.sending import Post, Receiver
from shmres.values import pickling
from shmres.values.message import MessageReducer
from shmres.workers.frames import Pickled


def dumps(
    value: Any, receiver: Receiver | None, undo: list[Any], *, by_value: bool = False
) -> Pickled:
    """`by_value` sends what the main module defines along, for workers that never import it."""
    if plain := dumps_plain(value, None):  # Making a reducer would cost a small task more.
        return plain
    try:
        reducer = _ByValue if by_value else MessageReducer
        return pickling.dumps(value, reducer(Post(receiver, undo=undo)))
    except Exception:
        while undo:
            undo.pop()()
        if by_value:
            raise
    return dumps(value, receiver, undo, by_value=True)


def reference_to(function: Callable[..., Any]) -> bytes | tuple[Any]:
    """The pickle of its name, which keeps a small task plain and so quick; or it, in a tuple."""
    if type(function) is types.FunctionType or isinstance(function, type) or _is_builtin(function):
        try:
            return pickle.dumps(function)
        except (AttributeError, pickle.PicklingError):
            pass
    return (function,)


def function_of(reference: bytes | tuple[Any]) -> Any:
    return pickle.loads(reference) if isinstance(reference, bytes) else reference[0]


def _is_builtin(function: Any) -> bool:
    is_native = type(function) is types.BuiltinFunctionType
    return is_native and type(function.__self__) is types.ModuleType


class _ByValue(MessageReducer):
    @functools.cached_property
    def _pickler(self) -> Any:
        return importing.import_module("cloudpickle").Pickler(io.BytesIO(), 5)

    def __call__(self, value: Any) -> Any:
        for reduce in (super().__call__, self._pickler.reducer_override):
            if (reduced := reduce(value)) is not NotImplemented:
                return reduced
        by_type = self._pickler.dispatch_table.get(type(value))
        return by_type(value) if by_type else NotImplemented


def dumps_by_value(value: Any) -> bytes:
    data: bytes = importing.import_module("cloudpickle").dumps(value)
    return data
