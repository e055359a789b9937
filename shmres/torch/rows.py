"""Batches of a TensorDataset, each made by one call a tensor instead of one a row."""

import contextlib
import math
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import dataset as torchs_datasets

from shmres.loader.collate import stacking
from shmres.torch.collate import collate_leniently, collates_rows_as_torch_does
from shmres.values.tensors import is_plain_memory, tensor_in


def are_selectable(dataset: Any, collate: Any) -> bool:
    """Only of the exact types, since a subclass may do anything."""
    is_default = collate is data.default_collate or collate is collate_leniently
    is_tensors = _is_torchs(inside_subsets(dataset), data.TensorDataset)
    return is_tensors and is_default and collates_rows_as_torch_does()


def inside_subsets(dataset: Any) -> Any:
    while _is_torchs(dataset, data.Subset):
        dataset = dataset.dataset
    return dataset


def select(dataset: Any, keys: Any) -> list[torch.Tensor] | None:
    """None if it might differ from torch's batch, or fails. The usual way then has the error."""
    with contextlib.suppress(Exception):
        indices = _as_indices(keys)
        while type(dataset) is data.Subset and indices is not None:
            indices, dataset = _looked_up(dataset.indices, indices), dataset.dataset
        is_fit = type(dataset) is data.TensorDataset and all(map(_is_plain, dataset.tensors))
        if is_fit and indices is not None and len(indices):
            rows = torch.from_numpy(indices)
            return [_rows_of(tensor, rows) for tensor in dataset.tensors]
    return None


def _is_torchs(dataset: Any, cls: type) -> bool:
    """The program may have given it, or its class, another way to fetch."""
    return type(dataset) is cls and all(
        getattr(method, "__globals__", None) is vars(torchs_datasets)
        for name in ("__getitem__", "__getitems__")
        if (method := getattr(dataset, name, None))
    )


def _as_indices(keys: Any) -> Any:
    indices = stacking.as_numbers(keys) if type(keys) is list else keys
    is_fit = type(indices) is np.ndarray and indices.ndim == 1 and indices.dtype.kind == "i"
    return np.ascontiguousarray(indices, np.int64) if is_fit else None


def _looked_up(table: Any, indices: Any) -> Any:
    if type(table) is list:
        return stacking.items_at(table, indices)
    if type(table) in (range, tuple):
        return _as_indices([table[index] for index in indices.tolist()])
    table = table.numpy() if type(table) is torch.Tensor else table
    return _as_indices(table[indices]) if type(table) is np.ndarray else None


def _is_plain(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.requires_grad:
        return False
    # torch stacks images that have their channels last into a batch that has too.
    shape = tensor.shape
    is_in_order = len(shape) < 4 or tensor.stride() == tuple(
        math.prod(shape[axis + 1 :]) for axis in range(len(shape))
    )
    return is_in_order and all(shape) and is_plain_memory(tensor, torch)


def _rows_of(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    if (buffer := stacking.block(len(rows) * (tensor.nbytes // len(tensor)))) is None:
        return tensor.index_select(0, rows)
    out = tensor_in(buffer, 0, str(tensor.dtype), (len(rows), *tensor.shape[1:]), None)
    return torch.index_select(tensor, 0, rows, out=out)
