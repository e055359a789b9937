"""A pickler for which numpy's arrays, like tensors, keep their strides and the memory they share.

Stored pickles name the functions here that rebuild them, so those keep their names and arguments.
"""

import copyreg
import sys
from typing import Any

import numpy as np

from shmres.values import internals
from shmres.values.convert import Array
from shmres.values.pickling import Pickler, Regions

_PICKLING_METHODS = ("__reduce_ex__", "__reduce__", "__setstate__")


class _TightRegions(Regions):
    @staticmethod
    def is_packed(span: int, used: int, views: int) -> bool:
        """The gaps in a view are kept only for the sake of other views."""
        return span > used if views == 1 else Regions.is_packed(span, used, views)


class ViewPickler(Pickler):
    regions_class = _TightRegions

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls in copyreg.dispatch_table:
            return super().reducer_override(value)
        if isinstance(value, np.ndarray) and value.nbytes and not value.dtype.hasobject:
            if all(getattr(cls, name) is getattr(np.ndarray, name) for name in _PICKLING_METHODS):
                return self._reduce_array(cls, np.asarray(value))
            if cls is np.ma.MaskedArray:
                masked: Any = value
                fill_value = internals.fill_value_of(masked)
                return _masked, (masked.data, masked.mask, fill_value, masked.hardmask)
        # pandas lets columns share memory until one is written, and a pickle forgets which do.
        if self._regions and _is_of_pandas(value):
            return internals.with_its_own_columns(value).__reduce_ex__(5)
        return super().reducer_override(value)

    def _reduce_array(self, cls: type, array: Array) -> Any:
        is_writable = array.flags.writeable
        reaches = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        size = sum(map(abs, reaches)) + array.itemsize
        if not (place := self._place(array.ctypes.data - before, size, array.nbytes, array)):
            array, before = array if array.flags.forc else array.copy("K"), 0
            place = self._apart(array.ctypes.data, array.nbytes, array)
        dtype = array.dtype.str if array.dtype.isbuiltin == 1 else array.dtype
        form = array.shape, dtype, array.strides
        return _array, (cls, place[0], place[1] + before, *form, is_writable)


def _is_of_pandas(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def _array(
    cls: Any, region: Any, offset: int, shape: Any, dtype: Any, strides: Any, is_writable: bool
) -> Any:
    array = np.ndarray.__new__(cls, shape, dtype, region[0], offset, strides)
    array.flags.writeable = is_writable
    return array


def _masked(data: Array, mask: Any, fill_value: Any, is_hard: bool) -> Any:
    masked: Any = np.ma.MaskedArray(data, mask, hard_mask=is_hard)
    internals.set_fill_value(masked, fill_value)
    return masked
