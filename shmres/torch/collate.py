"""torch's collation, with its stacking done straight into a worker's arena."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from shmres.loader.collate import stacking, tree
from shmres.loader.collate.structure import Column, Structure
from shmres.loader.collate.style import Style
from shmres.loader.failures import Refusal
from shmres.torch import internals
from shmres.values.tensors import is_plain_memory, tensor_in, to_tensor
from shmres.workers.failures import also

_TORCH_TAKES = {np.dtype(code) for code in "?bhilBHILefdFD"}


class TorchStyle(Style):
    """Columns as torch would have collated their samples."""

    def present(self, column: Column) -> Any:
        if isinstance(column, list):
            return column
        return column.tolist() if column.dtype.kind in "SU" else to_tensor(column)

    def assemble(self, structure: Structure, columns: list[Any]) -> Any:
        return _assembled(structure.root, iter(columns), list)


def _assembled(node: tree.Node | None, columns: Iterator[Any], texts: type) -> Any:
    """torch makes lists of plain tuples, and tuples of the strings in any sequence."""
    if node is None:
        return texts(column) if isinstance(column := next(columns), list) else column
    texts = list if node.kind == "mapping" else tuple
    parts = [_assembled(child, columns, texts) for child in node.children]
    return parts if node.kind == "tuple" else tree.container(node, parts)


def collate_leniently(samples: Any) -> Any:
    """`default_collate`, which also takes None, arrays of text, and any stride or byte order."""
    try:
        return data.default_collate(samples)
    except Exception as error:
        if not (isinstance(samples, list) and samples):
            raise
        try:
            return _as_columns(samples)
        except Refusal as refusal:
            message = f"{error}\n{refusal}"
        except Exception:
            raise error from None
        raise also(type(error), Refusal, message).with_traceback(error.__traceback__) from None


def _as_columns(samples: list[Any]) -> Any:
    def name(place: int) -> str:
        return f"sample {place} of the batch"

    structure, style = Structure.of(samples[0], name(0), ()), TorchStyle()
    for place, sample in enumerate(samples):
        structure.check_shapes(Structure.of(sample, name(place), ()))
    structure, columns = structure.columns(samples, name)
    return style.assemble(structure, [style.present(column) for column in columns])


def stack_into_the_arena() -> None:
    """In a worker. Entries that the program has put in the map itself are left alone."""
    internals.allocate_batches_with(_storage)
    functions = internals.collate_map()
    for cls, kind, ours in [
        (torch.Tensor, "tensor", _stack_tensors),
        (np.ndarray, "numpy_array", _stack_arrays),
        (int, "int", _stack_numbers),
        (float, "float", _stack_numbers),
    ]:
        if functions.get(cls) is internals.own_collate_function(kind):
            functions[cls] = ours


def collates_rows_as_torch_does() -> bool:
    """A row is a tuple of tensors. The program may have put a function in the map for either."""
    functions = internals.collate_map()
    stacks = functions.get(torch.Tensor) in (
        internals.own_collate_function("tensor"),
        _stack_tensors,
    )
    return stacks and not isinstance((), tuple(functions))


def _storage(size: int) -> Any:
    if (buffer := stacking.block(size)) is None:
        return torch.UntypedStorage(size, device="cpu")  # type: ignore[no-untyped-call]
    return tensor_in(buffer, 0, "torch.uint8", (size,), None).untyped_storage()


def _stack_numbers(batch: Any, *, collate_fn_map: Any = None) -> Any:
    if (array := stacking.as_numbers(batch)) is not None:
        return torch.from_numpy(array)
    kind = "float" if isinstance(batch[0], float) else "int"
    return internals.own_collate_function(kind)(batch, collate_fn_map=collate_fn_map)


def _stack_tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    if not is_plain_memory(first, torch):
        return internals.own_collate_function("tensor")(batch, collate_fn_map=collate_fn_map)
    shape, size = (len(batch), *first.shape), first.nbytes
    buffer = stacking.block(len(batch) * size) if type(first) is torch.Tensor else None
    if buffer is None:
        return torch.stack(batch, 0, out=first.new_empty(shape))
    out = tensor_in(buffer, 0, str(first.dtype), shape, None)
    return out if stacking.copy_tensors(batch, out) else torch.stack(batch, 0, out=out)


def _stack_arrays(batch: Any, *, collate_fn_map: Any = None) -> Any:
    is_ours = collate_fn_map and collate_fn_map.get(torch.Tensor) is _stack_tensors
    is_quick = is_ours and batch[0].dtype in _TORCH_TAKES
    if is_quick and (stacked := stacking.stack_arrays(batch)) is not None:
        return torch.from_numpy(stacked)
    return internals.own_collate_function("numpy_array")(batch, collate_fn_map=collate_fn_map)
