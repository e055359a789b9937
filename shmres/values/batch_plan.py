"""The options of a batch, checked before any element is taken."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shmres.store import arguments
from shmres.values import padding
from shmres.values.convert import Array
from shmres.values.schema import Schema, needs_dtypes
from shmres.values.value_type import ValueType
from shmres.wording import counted


class BatchPlan:
    put_row = staticmethod(padding.put_row)

    def __init__(
        self, schema: Schema, count: int, out: Any, pad: bool, pad_value: Any, return_lengths: bool
    ) -> None:
        if out is not None and not schema.is_typed:
            raise needs_dtypes(schema.label, "out")
        self.schema, self.pad = schema, arguments.boolean(schema.label, "pad", pad)
        self.return_lengths = arguments.boolean(schema.label, "return_lengths", return_lengths)
        components = schema.components
        self.outs = [None] * len(components) if out is None else schema.split(out, "out")
        self.fills = [
            _fill(component, value) if pad and component.is_ragged else None
            for component, value in zip(components, _pad_values(schema, pad_value), strict=True)
        ]
        for component, array in zip(components, self.outs, strict=True):
            if component.is_ragged and not pad and (array is not None or return_lengths):
                raise component.refusal("out= and return_lengths= are for padded batches")
            if array is not None:
                _check_out(component, array, count)

    def new_padded(self, index: int, shapes: Array) -> Array:
        """An array for values of these shapes, full of padding."""
        component, out = self.schema.components[index], self.outs[index]
        declared, fill = component.shape or (), self.fills[index]
        assert fill is not None
        if out is None:
            return padding.new_batch(shapes, declared, fill)
        if np.any(np.greater(needed := padding.row_shape(shapes, declared), out.shape[1:])):
            raise component.refusal(
                f"this batch needs rows of shape {needed}, but those of out have "
                f"{out.shape[1:]}; no element was taken"
            )
        batch: Array = out[: len(shapes)]
        batch[...] = fill
        return batch

    def lengths(self, shapes_by_component: list[Array | None]) -> Any:
        """The sizes of the varying dimensions, in the structure of an element."""
        lengths = [
            None if shapes is None else padding.lengths(shapes, component.shape or ())
            for component, shapes in zip(self.schema.components, shapes_by_component, strict=True)
        ]
        if self.schema.names is not None:
            pairs = zip(self.schema.names, lengths, strict=True)
            return {name: sizes for name, sizes in pairs if sizes is not None}
        return lengths[0] if len(lengths) == 1 else tuple(lengths)


def plan_batch(
    schema: Schema, count: int, out: Any, pad: bool, pad_value: Any, return_lengths: bool
) -> BatchPlan | None:
    """None for a plain batch, which needs no plan."""
    if out is None and return_lengths is False and not schema.has_ragged:
        return None
    return BatchPlan(schema, count, out, pad, pad_value, return_lengths)


def _pad_values(schema: Schema, pad_value: Any) -> tuple[Any, ...]:
    if isinstance(pad_value, Mapping) and schema.names is not None:
        return schema.split(dict.fromkeys(schema.names, 0) | dict(pad_value), "pad_value")
    if isinstance(pad_value, tuple | list):
        return schema.split(pad_value, "pad_value")
    return (pad_value,) * len(schema.components)


def _fill(component: ValueType, pad_value: Any) -> Array:
    if component.shape is None:
        raise component.refusal(
            "it was declared without a shape, so batches of it cannot be stacked; declare "
            "shapes=, or pass pad=False for lists of arrays"
        )
    try:
        return padding.as_padding(pad_value, component.dtype)
    except ValueError as error:
        raise component.refusal(f"pad_value {pad_value!r} does not suit it: {error}") from None


def _check_out(component: ValueType, out: Any, count: int) -> None:
    rows = len(component.checked_out(out, (None, *(component.shape or ()))))
    if rows < count:
        raise component.refusal(f"out has {counted(rows, 'row')}, too few for a batch of {count:,}")
