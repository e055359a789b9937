"""The dtype and shape of a queue's component, a table's values or a variable's array."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from shmres.errors import DataLossError, InvalidArgumentError, OutOfMemoryError
from shmres.store import arguments
from shmres.store.arguments import Shape
from shmres.store.resource import Resource
from shmres.values import blobs, dtypes
from shmres.values.convert import Array, check_not_a_table, convert


class ValueType:
    """A shape of None allows any. Every refusal ends with the label."""

    way_out = ""
    """What to do about a value that cannot be encoded."""

    def __init__(self, label: str, type_name: str, shape: Shape | None) -> None:
        self.label, self.type_name, self.shape = label, type_name, shape
        self.dtype = dtypes.numpy_dtype(type_name)
        self.is_blob = type_name in dtypes.BLOB_TYPES
        self.is_ragged = not self.is_blob and (shape is None or None in shape)
        self.fixed_bytes = None
        if not (self.is_blob or self.is_ragged):
            self.fixed_bytes = self.dtype.itemsize * math.prod(size or 0 for size in shape or ())
            if self.fixed_bytes > arguments.MAX_BYTES:
                raise self.refusal(
                    f"shape {shape} is above the limit of {arguments.MAX_BYTES:,} bytes"
                )

    def cast(self, value: Any) -> Array:
        """A C-contiguous array of this dtype, in whatever shape `value` has."""
        try:
            return convert(value, self.dtype)
        except ValueError as error:
            raise self.refusal(str(error)) from None

    def convert(self, value: Any, batched: bool) -> Array:
        array = self.cast(value)
        if batched and array.shape == (0,):
            return array  # An empty list cannot show the shape of its rows.
        if array.ndim < batched or not arguments.fits(array.shape[batched:], self.shape):
            wanted = f"a batch of rows of shape {self.shape}" if batched else f"shape {self.shape}"
            raise self.refusal(f"expected {wanted}, got shape {array.shape}")
        return array

    def encode(self, value: Any) -> bytes:
        try:
            return blobs.encode(self.type_name, value)
        except MemoryError:
            raise self.out_of_memory("this value") from None
        except ValueError as error:
            raise self.refusal(f"{error}; {self.way_out}" if self.way_out else str(error)) from None

    def decode(self, data: bytes) -> Any:
        return blobs.decode(self.type_name, data)

    def rows(self, batch: Any) -> tuple[Any, ...]:
        """The values in a batch, if they vary in size."""
        refuse_a_table(self.label, batch)
        is_one_value = isinstance(batch, str | bytes | bytearray | Mapping)
        if not is_one_value or isinstance(batch, Resource):  # A table stands for its keys.
            try:
                # Since Python 3.14, only a list refuses an absurd length before filling memory.
                return tuple(list(batch))  # noqa: C414
            except MemoryError:
                raise self.out_of_memory("this batch") from None
            except TypeError:
                pass
        raise self.refusal(f"expected a sequence of values, got one {type(batch).__name__}")

    def checked_out(self, out: Any, shape: Shape) -> Array:
        """An `out=` argument, if results of this type and `shape` can be written into it."""
        if not isinstance(out, np.ndarray):
            got = type(out).__name__
        elif out.dtype != self.dtype or not arguments.fits(out.shape, shape):
            got = f"{out.dtype} with shape {out.shape}"
        elif out.flags.c_contiguous and out.flags.writeable:
            return out
        else:
            raise self.refusal("out must be writable and C-contiguous")
        raise self.refusal(f"out must be an array of {self.dtype} with shape {shape}, got {got}")

    def refusal(self, reason: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{reason} [{self.label}]")

    def out_of_memory(self, what: str, error: MemoryError | None = None) -> OutOfMemoryError:
        numpy_error = error.__context__ if isinstance(error, OutOfMemoryError) else error
        figures = f" ({numpy_error})" if str(numpy_error or "") else ""
        return OutOfMemoryError(
            f"out of memory: {what} is too large to copy{figures}; give less at a time "
            f"[{self.label}]"
        )

    def damaged(self, cause: BaseException | None = None) -> DataLossError:
        """For a stored value that cannot be read, and is dropped."""
        reason = f" ({cause!r})" if cause else ""
        return DataLossError(
            f"a value cannot be decoded{reason}, so it was dropped from {self.label}; no other was"
        )


def refuse_a_table(label: str, value: Any) -> None:
    try:
        check_not_a_table(value)
    except ValueError as error:
        raise InvalidArgumentError(f"{error} [{label}]") from None


def declare_type(label: str, dtype: Any, declared_shape: Any) -> tuple[str, Shape | None]:
    """A declared dtype and shape, in the one form that a spec holds."""
    type_name = dtypes.type_name(label, dtype)
    shape = None if declared_shape is None else arguments.shape(label, declared_shape)
    if type_name not in dtypes.BLOB_TYPES:
        return type_name, shape
    if shape:
        raise InvalidArgumentError(
            f"each {type_name} value stands alone, so its shape is (), not {shape}; "
            f"for a list of values use dtype object [{label}]"
        )
    return type_name, ()
