"""A state as the records of a `torch.save` file, with its tensors still in the trainer's memory.

Pickling small tensors takes longer than copying them. So a usual tensor is pickled as a mark, which
is then replaced by opcodes that were made for it in an earlier save.
"""

import functools
import io
import itertools
import mmap
import os
import pickle
import sys
from collections import OrderedDict
from typing import Any

import torch

from shmres.errors import InvalidArgumentError
from shmres.torch.checkpointer import internals
from shmres.writer.copying import copy
from shmres.writer.slots import ALIGNMENT

_PROTOCOL = 2  # which `weights_only` reads
_MARK = int.from_bytes(os.urandom(16))
_MARK_PICKLED = pickle.dumps(_MARK, _PROTOCOL)[2:-1] + pickle.BINPERSID
_OF_TORCH = frozenset({torch.Tensor, torch.UntypedStorage, torch.TypedStorage})
_NO_HOOKS: OrderedDict[Any, Any] = OrderedDict()
_CPU = torch.device("cpu")


class Snapshot:
    def __init__(self, states: dict[str, Any], notes: dict[str, bytes]) -> None:
        self.index: list[tuple[str, int, int]] = []
        self._size = 0
        self._names: dict[tuple[Any, ...], str] = {}
        self._storages: list[torch.UntypedStorage] = []  # Some have no other holder.
        self._on_host: list[tuple[int, int, int]] = []
        self._on_devices: list[tuple[int, torch.UntypedStorage]] = []
        self._opcodes: list[bytes] = []
        try:
            around = self._pickled(states).split(_MARK_PICKLED)
        except Exception as error:
            raise InvalidArgumentError(
                f"the state of {self._culprit(states)!r} does not pickle ({error}); have it hold "
                f"only tensors and plain values"
            ) from error
        pickled = b"".join(itertools.chain(*zip(around, [*self._opcodes, b""], strict=True)))
        small = {"data.pkl": pickled, "byteorder": sys.byteorder.encode(), "version": b"3\n"}
        self._small = [(self._place(name, len(one)), one) for name, one in (small | notes).items()]

    def copy_to(self, memory: mmap.mmap) -> None:
        for at, storage in self._on_devices:
            host = torch.frombuffer(memory, dtype=torch.uint8, count=storage.nbytes(), offset=at)
            host.untyped_storage().copy_(storage)
        copy(memory, self._on_host, torch.get_num_threads())
        for at, data in self._small:
            memory[at : at + len(data)] = data

    def _pickled(self, value: Any) -> bytes:
        pickler = _Pickler(file := io.BytesIO(), _PROTOCOL)
        pickler.persistent_id = self._id_of  # type: ignore[method-assign]
        pickler.dump(value)
        return file.getvalue()

    def _culprit(self, states: dict[str, Any]) -> str | None:
        for name, state in states.items():
            try:
                self._pickled(state)
            except Exception:
                return name
        return None

    def _id_of(self, value: Any) -> Any:
        """Any other tensor is left to torch, which comes back with its storages."""
        if (kind := type(value)) not in _OF_TORCH:
            return None
        if kind is not torch.Tensor:
            storage, kind, length = internals.parts_of(value)
            name = self._record(storage, storage.nbytes(), storage.device, kind)
            return "storage", kind, name, str(storage.device), length
        is_odd = value.is_quantized or value.is_nested or value.is_conj() or value.is_neg()
        if is_odd or value.layout is not torch.strided or value.__dict__:
            return None
        if not ((is_cpu := value.is_cpu) or value.is_cuda):
            return None
        storage, device = value.untyped_storage(), _CPU if is_cpu else value.device
        name = self._record(storage, size := storage.nbytes(), device, torch.UntypedStorage)
        view = value.storage_offset(), value.shape, value.stride()
        self._opcodes.append(_opcodes(name, device, size, *view, value.requires_grad, value.dtype))
        return _MARK

    def _record(self, storage: Any, size: int, device: torch.device, kind: type) -> str:
        """Tensors that share a storage share a record, so tied weights stay tied."""
        key = (address := storage.data_ptr()), size, device, kind
        if not size or (name := self._names.get(key)) is None:
            name = self._names[key] = str(len(self._storages))
            self._storages.append(storage)
            at = self._place("data/" + name, size)
            if size and not address:
                raise ValueError("a tensor's memory has been freed")
            if device is _CPU or device == _CPU:
                self._on_host.append((at, address, size))
            elif size:
                self._on_devices.append((at, storage))
        return name

    def _place(self, name: str, size: int) -> int:
        at = self._size + -self._size % ALIGNMENT
        self.index.append((name, at, size))
        self._size = at + size
        return at


class _Pickler(pickle.Pickler):
    """Before Python 3.13, only a subclass's `persistent_id` can be set."""


@functools.lru_cache(1 << 16)
def _opcodes(name: str, device: torch.device, size: int, *tensor: Any) -> bytes:
    """They neither use nor add to the pickle's memo, so they can stand anywhere in it."""
    offset, shape, stride, requires_grad, dtype = tensor
    storage = "storage", torch.UntypedStorage, name, str(device), size
    rest = offset, tuple(shape), stride, requires_grad, _NO_HOOKS, dtype
    arguments = _bare(storage) + pickle.BINPERSID + b"".join(map(_bare, rest))
    return _bare(internals.rebuild_tensor) + pickle.MARK + arguments + pickle.TUPLE + pickle.REDUCE


def _bare(value: Any) -> bytes:
    pickler = pickle.Pickler(file := io.BytesIO(), _PROTOCOL)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()[2:-1]
