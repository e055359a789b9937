"""How tasks and results are pickled: as multiprocessing would, and by cloudpickle if it cannot."""

import contextlib
import functools
import io
import mmap
import pickle
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from shmres import importing
from shmres._core.elements.plain import dumps_plain
from shmres.store.sending import Post, Receiver, undo_all
from shmres.values import pickling
from shmres.values.message import MessageReducer
from shmres.workers.frames import Pickled


def dumps(
    value: Any, receiver: Receiver | None, undo: list[Any], *, like_loky: bool = False
) -> Pickled:
    """loky's workers never import the main module, so what that defines must be sent along."""
    if like_loky:
        return _dumps(value, _LikeLoky(Post(receiver, undo=undo)))
    if plain := dumps_plain(value, None):  # A reducer would cost it more.
        return plain
    with contextlib.suppress(Exception):
        return _dumps(value, MessageReducer(Post(receiver, undo=undo)))
    return _dumps(value, _ByValue(Post(receiver, undo=undo)))


def _dumps(value: Any, reducer: MessageReducer) -> Pickled:
    try:
        return pickling.dumps(value, reducer)
    except Exception:
        undo_all(reducer.post.undo)
        raise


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


class _LikeLoky(_ByValue):
    """A memmap goes by its file, since tasks write their results there."""

    def __call__(self, value: Any) -> Any:
        whole = value
        while isinstance(whole, np.memmap) and not isinstance(whole.base, mmap.mmap):
            whole = whole.base
        if not (
            isinstance(whole, np.memmap) and whole.filename and whole.mode != "c" and value.size
        ):
            return super().__call__(value)
        file = whole.filename, "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes
        return _mapped, (
            *file,
            value.shape,
            value.dtype,
            value.ctypes.data - whole.ctypes.data,
            value.strides,
        )


def _mapped(
    path: Any, mode: Any, start: int, size: int, shape: Any, dtype: Any, *place: Any
) -> Any:
    whole = np.memmap(path, np.uint8, mode, start, size)
    return np.ndarray.__new__(np.memmap, shape, dtype, whole, *place)


def dumps_by_value(value: Any) -> bytes:
    data: bytes = importing.import_module("cloudpickle").dumps(value)
    return data
