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
from torch import Tensor, UntypedStorage, strided

from shmres.errors import InvalidArgumentError
from shmres.torch.checkpointer import internals
from shmres.writer.copying import copy
from shmres.writer.slots import Index

_PROTOCOL = 2  # which `weights_only` reads
_MARK = int.from_bytes(os.urandom(16))
_MARK_PICKLED = pickle.dumps(_MARK, _PROTOCOL)[2:-1] + pickle.BINPERSID
_OF_TORCH = frozenset({Tensor, UntypedStorage, torch.TypedStorage})
_FREED = "a tensor's memory has been freed, so it cannot be saved; leave it out of the state"
_LINE = 64  # bytes of the cache's, which are copied fastest whole

Key = tuple[int, int, str, type | None]
"""A storage's address, size, device and class. Tensors of one key share a record, and stay tied."""


class Snapshot:
    def __init__(self, states: dict[str, Any], notes: dict[str, bytes]) -> None:
        self._tensors: list[Tensor] = []
        self._numbers: dict[Key, int] = {}
        self._storages: dict[Key, UntypedStorage] = {}  # Some have no other holder.
        try:
            around = self._pickled(states).split(_MARK_PICKLED)
        except Exception as error:
            raise InvalidArgumentError(
                f"the state of {self._culprit(states)!r} does not pickle ({error}); have it hold "
                f"only tensors and plain values"
            ) from error
        pickled = b"".join(itertools.chain(*zip(around, [*self._opcodes(), b""], strict=True)))
        small = {"data.pkl": pickled, "byteorder": sys.byteorder.encode(), "version": b"3\n"}
        self._small = small | notes
        self._large, at = _laid_out(tuple([key[1] for key in self._numbers]))
        self.index = list(self._large)
        for name, data in self._small.items():
            self.index.append((name, at, len(data)))
            at += len(data)

    def copy_to(self, memory: mmap.mmap) -> None:
        on_host = []
        for key, (_, at, size) in zip(self._numbers, self._large, strict=True):
            address, _, device, _ = key
            if size and device == "cpu":
                on_host.append((at, address, size))
            elif size:
                host = torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=at)
                host.untyped_storage().copy_(self._storages[key])
        copy(memory, on_host, torch.get_num_threads())
        for name, at, size in self.index[len(self._numbers) :]:
            memory[at : at + size] = self._small[name]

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
        """An unusual tensor is left to torch, which comes back with its storages."""
        if (kind := type(value)) not in _OF_TORCH:
            return None
        if kind is not Tensor:
            storage, kind, length = internals.parts_of(value)
            device = str(storage.device)
            number = self._number(storage, storage.nbytes(), device, kind)
            return "storage", kind, str(number), device, length
        is_odd = value.is_quantized or value.is_nested or value.is_conj() or value.is_neg()
        if is_odd or value.layout is not strided or value.__dict__:
            return None
        if not (value.is_cpu or value.is_cuda):
            return None
        self._tensors.append(value)
        return _MARK

    def _opcodes(self) -> list[bytes]:
        opcodes = []
        for one in self._tensors:
            storage, device = one.untyped_storage(), "cpu" if one.is_cpu else str(one.device)
            if not (size := storage.nbytes()) and one.numel():
                raise InvalidArgumentError(_FREED)
            number = self._number(storage, size, device, None)
            view = one.storage_offset(), one.shape, one.stride(), one.requires_grad
            opcodes.append(_rebuilding(number, device, size, view, one.dtype))
        return opcodes

    def _number(self, storage: UntypedStorage, size: int, device: str, kind: type | None) -> int:
        if not (address := storage.data_ptr()) and size:
            raise InvalidArgumentError(_FREED)
        key = address or id(storage), size, device, kind
        self._storages[key] = storage
        return self._numbers.setdefault(key, len(self._numbers))


class _Pickler(pickle.Pickler):
    """Only a subclass's `persistent_id` can be set."""


@functools.lru_cache(4)
def _laid_out(sizes: tuple[int, ...]) -> tuple[Index, int]:
    """The storages' records, and where they end."""
    *offsets, end = itertools.accumulate((size + -size % _LINE for size in sizes), initial=0)
    return [(f"data/{n}", offsets[n], size) for n, size in enumerate(sizes)], end


@functools.lru_cache(1 << 16)
def _rebuilding(number: int, device: str, size: int, view: tuple[Any, ...], dtype: Any) -> bytes:
    """The opcodes neither use nor add to the pickle's memo, so they can stand anywhere in it."""
    storage = _bare(("storage", UntypedStorage, str(number), device, size)) + pickle.BINPERSID
    offset, shape, *rest = view
    arguments = storage + b"".join(map(_bare, (offset, tuple(shape), *rest, OrderedDict(), dtype)))
    return _bare(internals.rebuild_tensor) + pickle.MARK + arguments + pickle.TUPLE + pickle.REDUCE


def _bare(value: Any) -> bytes:
    pickler = pickle.Pickler(file := io.BytesIO(), _PROTOCOL)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()[2:-1]
