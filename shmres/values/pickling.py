"""Python values as a pickle and, apart from it, the bytes of their arrays and CPU tensors.

Those bytes are neither copied nor shared here, so the caller can put them where it likes, and a
stored value does not depend on its sender staying alive. Stored pickles name the functions here
and in `tensors` that rebuild them, so those keep their names and arguments.
"""

import bisect
import io
import math
import pickle
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from shmres._core.elements.plain import Memory, dumps_plain, loads_plain
from shmres.values import tensors
from shmres.values.convert import Array
from shmres.values.reducers import Reducer

# A view that is spread this thinly over this much memory is packed, and so loses its strides.
_THIN, _WIDE = 16, 1 << 20


def dumps(value: Any, reducer: Reducer) -> tuple[bytes, list[memoryview]]:
    """The pickle, and flat views of the memory that it refers to."""
    plain = dumps_plain(value, sys.modules.get("torch"))
    if plain and not (reducer.shares_tensors and any(map(_is_shared, plain[1]))):
        return plain
    return Pickler.dumps(value, reducer)


def loads(data: bytes, buffers: Iterable[Any] = ()) -> Any:
    """Its arrays and tensors view `buffers`, which must be writable."""
    if data.startswith(pickle.PROTO):
        return pickle.loads(data, buffers=buffers)
    return loads_plain(data, buffers, tensors.tensor_in)


def _is_shared(view: memoryview) -> bool:
    return tensors.is_shared(getattr(view.obj, "owner", None))


def _buffer_at(address: int, size: int, owner: object) -> pickle.PickleBuffer:
    return pickle.PickleBuffer(Memory(address, size, owner))


def _alignment(view: Any) -> int:
    """That which its items have now, up to the 16 bytes that any type needs."""
    address = view.ctypes.data if isinstance(view, np.ndarray) else view.data_ptr()
    return math.gcd(address, view.itemsize, 16)


class Regions:
    """Tensors whose memory overlaps travel as one region, so that they still share it."""

    def __init__(self, spans: list[tuple[int, int, int, Any]]) -> None:
        merged: list[list[Any]] = []
        for start, end, used, tensor in sorted(spans, key=lambda span: span[0]):
            if merged and start < merged[-1][1]:
                merged[-1][1:3] = max(merged[-1][1], end), merged[-1][2] + used
                merged[-1][3].append(tensor)
            else:
                merged.append([start, end, used, [tensor]])
        self._merged = merged
        self._buffers: dict[int, tuple[tuple[pickle.PickleBuffer], int]] = {}
        self.change_anything = any(
            len(owners) > 1 or self.is_packed(end - start, used, len(owners))
            for start, end, used, owners in merged
        )

    @staticmethod
    def is_packed(span: int, used: int, views: int) -> bool:
        return span > max(_WIDE, _THIN * used)

    def find(self, address: int, size: int) -> tuple[Any, int] | None:
        """The region that holds these bytes, and their offset. None if they are best packed."""
        place = bisect.bisect(self._merged, address, key=lambda region: region[0]) - 1
        start, end, used, owners = self._merged[place]
        if not start <= address <= end - size or self.is_packed(end - start, used, len(owners)):
            return None
        if place not in self._buffers:
            start -= start % max(map(_alignment, owners))  # A view of bytes may start anywhere.
            # In a tuple, which pickle's memo knows and sends once.
            self._buffers[place] = (_buffer_at(start, end - start, owners),), start
        region, start = self._buffers[place]
        return region, address - start


class Pickler(pickle.Pickler):
    """It pickles a second time, with `regions`, if the first time shows that those are needed."""

    regions_class = Regions

    @classmethod
    def dumps(cls, value: Any, reducer: Reducer) -> tuple[bytes, list[memoryview]]:
        pickler = cls(value, None, reducer)
        if pickler.is_spread or len(pickler.spans) > 1:
            regions = cls.regions_class(pickler.spans)
            if regions.change_anything:
                pickler = cls(value, regions, reducer)
        return pickler.file.getvalue(), [buffer.raw() for buffer in pickler.buffers]

    def __init__(self, value: Any, regions: Regions | None, reducer: Reducer) -> None:
        self.file = io.BytesIO()
        self.buffers: list[pickle.PickleBuffer] = []
        self.spans: list[tuple[int, int, int, Any]] = []
        self.is_spread = False
        self._regions, self._reducer, self._torch = regions, reducer, sys.modules.get("torch")
        super().__init__(self.file, 5, buffer_callback=self.buffers.append)
        self.dump(value)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return reduce_array(value)
        if (reduced := self._reducer(value)) is not NotImplemented:
            return reduced
        if (torch := self._torch) and type(value) is torch.UntypedStorage:  # whose own is broken
            return tensors.storage_of, (
                torch.empty(0, dtype=torch.uint8, device=value.device).set_(value),
            )
        if torch is None or not isinstance(value, torch.Tensor):
            return NotImplemented
        cls: Any = type(value)
        if cls is not torch.Tensor or value.requires_grad or value.__dict__:
            if not (tensors.only_adds_attributes(cls) and tensors.is_plain_memory(value, torch)):
                return self._reduce_unusual(value, torch)
            plain = value.as_subclass(torch.Tensor).detach()
            return tensors.dressed, (plain, cls, value.requires_grad, value.__dict__)
        if not tensors.is_plain_memory(value, torch):
            return self._reduce_unusual(value, torch)
        return self._reduce_tensor(value)

    def _reduce_unusual(self, tensor: Any, torch: Any) -> Any:
        cls: Any = type(tensor)
        if cls is torch.Tensor and str(tensor.layout).startswith("torch.sparse"):
            return tensors.sparse_tensor, tensors.sparse_parts(tensor)
        if tensors.only_adds_attributes(cls) and tensors.is_narrow_view(tensor, torch):
            own = tensor.as_subclass(torch.Tensor).detach().clone()  # torch would send all of it.
            return tensors.dressed, (own, cls, tensor.requires_grad, tensor.__dict__)
        return NotImplemented

    def _reduce_tensor(self, tensor: Any) -> Any:
        shape, strides, address = tuple(tensor.shape), tensor.stride(), tensor.data_ptr()
        size = used = tensor.nbytes
        if not used:
            return _empty_tensor, (tensor.dtype, shape, strides)
        if not tensor.is_contiguous():
            last = sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
            size = (last + 1) * tensor.itemsize
        if not (place := self._place(address, size, used, tensor)):
            tensor = tensor.clone() if size > used else tensor
            strides, size = tensor.stride(), min(size, used)
            place = self._apart(tensor.data_ptr(), size, tensor)
        return _tensor, (*place, str(tensor.dtype), shape, strides)

    def _place(self, address: int, size: int, used: int, owner: Any) -> tuple[Any, int] | None:
        """As `Regions.find`, for a view that uses so many of these bytes."""
        if self._regions is not None:
            return self._regions.find(address, size)
        self.is_spread |= size > used
        self.spans.append((address, address + size, used, owner))
        return self._apart(address, size, owner)

    @staticmethod
    def _apart(address: int, size: int, owner: Any) -> tuple[Any, int]:
        return (_buffer_at(address, size, owner),), 0


def reduce_array(array: Array) -> Any:
    """With its bytes in a buffer apart, which is writable even if the array is not."""
    dtype = array.dtype
    if dtype.hasobject or not array.nbytes:
        return array.__reduce__()
    order = "F" if array.flags.fnc else "C"
    array = np.asarray(array, order=order)  # type: ignore[call-overload]
    flat = array.reshape(-1, order=order).view(np.uint8)
    buffer = _buffer_at(flat.ctypes.data, flat.size, flat)
    name = dtype.str if dtype.isbuiltin == 1 else dtype
    return np.ndarray, (array.shape, name, buffer, 0, None, order)


def _tensor(region: tuple[Any], offset: int, dtype: str, shape: Any, strides: Any) -> Any:
    return tensors.tensor_in(region[0], offset, dtype, shape, strides)


def _empty_tensor(dtype: Any, shape: Any, strides: Any) -> Any:
    import torch

    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
