"""A value that is pickled once, for any number of processes that are started afresh.

The pickle and its large arrays lie in one file in memory, which each of them maps copy-on-write.
"""

import io
import mmap
import os
import pickle
from multiprocessing import context
from typing import Any

import numpy as np

from shmres.store.sending import Post, Sendable
from shmres.values import pickling, reducers
from shmres.workers import frames

_LARGE = 1 << 16
_ALIGNMENT = 64

_enclosed: list[Any] = []  # of the shipment that is being opened


class Shipment:
    """It pickles as an argument of a `Process`, and calling it there gives the value."""

    def __init__(self, value: Any) -> None:
        self._file = frames.memory_file("shipment")
        self._enclosures: list[Any] = []
        """What can be sent only to one process at a time: descriptors, and torch's tensors."""
        self._spans: list[tuple[int, int]] = []
        self.resources: list[Sendable] = []
        """They must live for as long as another process may start."""
        spawning = context.get_spawning_popen()
        context.set_spawning_popen(self)  # type: ignore[arg-type]  # Locks pickle only for one.
        try:
            self._append(_Pickler(self).dumps(value))
        except BaseException:
            self.close()
            raise
        finally:
            context.set_spawning_popen(spawning)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"resources": []}

    def __call__(self) -> Any:
        whole = memoryview(mmap.mmap(self._file.fd, 0, access=mmap.ACCESS_COPY))
        os.close(self._file.fd)
        *buffers, data = (whole[start:end] for start, end in self._spans)
        _enclosed[:], self._enclosures = self._enclosures, []
        try:
            return pickle.loads(data, buffers=buffers)
        finally:
            _enclosed.clear()

    def close(self) -> None:
        for one in (self._file, *self._enclosures):
            if isinstance(one, frames.Descriptor):
                os.close(one.fd)
        self._enclosures, self.resources = [], []

    def enclose(self, value: Any) -> tuple[Any, ...]:
        self._enclosures.append(value)
        return _enclosure, (len(self._enclosures) - 1,)

    def keeps_in_the_pickle(self, buffer: pickle.PickleBuffer) -> bool:
        if is_small := buffer.raw().nbytes < _LARGE:
            return is_small
        self._append(buffer.raw())
        return False

    # multiprocessing's reducers ask these of what is starting a process.

    def duplicate_for_child(self, fd: int) -> int:
        self.enclose(frames.Descriptor(os.dup(fd)))
        return len(self._enclosures) - 1

    def DupFd(self, number: int) -> "_EnclosedDescriptor":
        return _EnclosedDescriptor(number)

    def _append(self, data: memoryview) -> None:
        start = -(-self._spans[-1][1] // _ALIGNMENT) * _ALIGNMENT if self._spans else 0
        with open(self._file.fd, "wb", closefd=False) as file:
            file.seek(start)
            self._spans.append((start, start + file.write(data)))


class _Pickler(pickle.Pickler):
    def __init__(self, shipment: Shipment) -> None:
        self._file, self._resources = io.BytesIO(), shipment.resources
        super().__init__(self._file, 5, buffer_callback=shipment.keeps_in_the_pickle)
        self.dispatch_table = {
            cls: shipment.enclose if reducers.is_fleeting(reduce) else reduce
            for cls, reduce in reducers.of_multiprocessing().items()
        }

    def dumps(self, value: Any) -> memoryview:
        self.dump(value)
        return self._file.getbuffer()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Sendable):
            self._resources.append(value)
            return Post(None).reduce(value)
        return pickling.reduce_array(value) if type(value) is np.ndarray else NotImplemented


class _EnclosedDescriptor:
    def __init__(self, number: int) -> None:
        self._number = number

    def detach(self) -> int:
        fd: int = _enclosed[self._number].fd
        return fd


def _enclosure(number: int) -> Any:
    return _enclosed[number]
