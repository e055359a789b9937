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
from torch import Tensor, strided

from shmres.errors import InvalidArgumentError
from shmres.torch.checkpointer import internals
from shmres.writer.copying import copy

_PROTOCOL = 2  # which `weights_only` reads
_MARK = int.from_bytes(os.urandom(16))
_MARK_PICKLED = pickle.dumps(_MARK, _PROTOCOL)[2:-1] + pickle.BINPERSID
_OF_TORCH = frozenset({Tensor, torch.UntypedStorage, torch.TypedStorage})
_FREED = "a tensor's memory has been freed, so it cannot be saved; leave it out of the state"
_LINE = 64  # bytes of the cache's, which are copied fastest whole

Key = tuple[int, int, str, type | None]
"""A storage's address, size, device and class. Tensors of one key share a record, and stay tied."""


class Snapshot:
    def __init__(self, states: dict[str, Any], notes: dict[str, bytes]) -> None:
        self._tensors: list[Tensor] = []
        self._numbers: dict[Key, int] = {}
        self._storages: dict[Key, torch.UntypedStorage] = {}  # Some have no other holder.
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
        names = [*(f"data/{number}" for number in self._numbers.values()), *self._small]
        sizes = [*(key[1] for key in self._numbers), *map(len, self._small.values())]
        self._offsets = [0, *itertools.accumulate([size + -size % _LINE for size in sizes[:-1]])]
        self.index = list(zip(names, self._offsets, sizes, strict=True))

    def copy_to(self, memory: mmap.mmap) -> None:
        on_host = []
        for key, at in zip(self._numbers, self._offsets, strict=False):
            address, size, device, _ = key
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
            return "storage", kind, str(self._number(storage, device, kind)), device, length
        is_odd = value.is_quantized or value.is_nested or value.is_conj() or value.is_neg()
        if is_odd or value.layout is not strided or value.__dict__:
            return None
        if not (value.is_cpu or value.is_cuda):
            return None
        self._tensors.append(value)
        return _MARK

    def _opcodes(self) -> list[bytes]:
        described = []
        for one in self._tensors:
            storage, device = one.untyped_storage(), "cpu" if one.is_cpu else str(one.device)
            number = self._number(storage, device, None)
            view = one.storage_offset(), tuple(one.shape), one.stride(), one.requires_grad
            if not (size := storage.nbytes()) and one.numel():
                raise InvalidArgumentError(_FREED)
            described.append((number, device, size, view, one.dtype))
        return list(itertools.starmap(_rebuilding, described))

    def _number(self, storage: torch.UntypedStorage, device: str, kind: type | None) -> int:
        address, size = storage.data_ptr(), storage.nbytes()
        if size and not address:
            raise InvalidArgumentError(_FREED)
        key = address or id(storage), size, device, kind
        self._storages.setdefault(key, storage)
        return self._numbers.setdefault(key, len(self._numbers))


class _Pickler(pickle.Pickler):
    """Only a subclass's `persistent_id` can be set."""


@functools.lru_cache(1 << 16)
def _rebuilding(number: int, device: str, size: int, view: tuple[Any, ...], dtype: Any) -> bytes:
    """The opcodes neither use nor add to the pickle's memo, so they can stand anywhere in it."""
    storage = _bare(("storage", torch.UntypedStorage, str(number), device, size)) + pickle.BINPERSID
    arguments = storage + b"".join(map(_bare, (*view, OrderedDict(), dtype)))
    return _bare(internals.rebuild_tensor) + pickle.MARK + arguments + pickle.TUPLE + pickle.REDUCE


def _bare(value: Any) -> bytes:
    pickler = pickle.Pickler(file := io.BytesIO(), _PROTOCOL)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()[2:-1]
