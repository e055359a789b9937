"""The structure of samples, and turning many of them into one column for each leaf."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple, Self

import numpy as np

from shmres.loader.collate import tree
from shmres.loader.collate.stacking import empty, stack_arrays
from shmres.loader.collate.tree import Node, Path
from shmres.loader.failures import Refusal
from shmres.values import dtypes, padding
from shmres.values.convert import Array, check_not_a_table, convert, from_tensor

Column = Any
"""An array with a row for each sample; or a list, for blobs and for arrays yet to be padded."""

_MISFITS = (ValueError, TypeError, LookupError, RuntimeError)


class Leaf(NamedTuple):
    path: Path
    type_name: str
    shape: tuple[int | None, ...]
    pad_field: Any  # as the user named it, if this leaf is padded

    @property
    def is_array(self) -> bool:
        return self.type_name not in dtypes.BLOB_TYPES

    @property
    def is_padded(self) -> bool:
        return None in self.shape

    def __str__(self) -> str:
        place = "".join(f"[{key!r}]" for key in self.path)
        return f"{self.type_name} of shape {self.shape}" + (f" at {place}" if place else "")


class Structure(NamedTuple):
    root: Node | None
    leaves: tuple[Leaf, ...]
    origin: str
    """The name of the sample that it came from."""

    @classmethod
    def of(cls, sample: Any, origin: str, pad_fields: Sequence[Any]) -> Self:
        def fields_for(path: Path) -> list[Any]:
            spellings = [path, ".".join(map(str, path)), *path[:1] * (len(path) == 1)]
            return [field for field in pad_fields if field in spellings]

        root, values = tree.flatten(sample, lambda path, _: bool(fields_for(path)))
        leaves = tuple(_leaf(origin, path, values[path], fields_for(path)) for path in values)
        if unknown := [f for f in pad_fields if not any(f in fields_for(path) for path in values)]:
            known = [".".join(map(str, path)) for path in values][:20]
            raise Refusal(f"Loader: pad_fields has {unknown}, but {origin} has {known}")
        return cls(root, leaves, origin)

    @classmethod
    def from_plain(cls, plain: Any) -> Self:
        root, leaves, origin = plain
        return cls(tree.node_from_plain(root), tuple(Leaf(*tree.frozen(x)) for x in leaves), origin)

    def types(self) -> dict[str, str]:
        """Its dtypes, as a saved state holds them."""
        return {repr(leaf.path): leaf.type_name for leaf in self.leaves}

    def with_types(self, types: dict[str, str]) -> "Structure":
        """Its numbers as they were in the run that is being resumed, whose first batch set them."""
        leaves = [
            leaf._replace(type_name=types.get(repr(leaf.path), "object")) for leaf in self.leaves
        ]
        pairs = zip(self.leaves, leaves, strict=True)
        return self._replace(leaves=tuple(b if _are_numbers(a, b) else a for a, b in pairs))

    def conform(self, other: "Structure", columns: list[Column]) -> list[Column]:
        """Another worker's columns, in this order and with these dtypes."""
        if other.leaves == self.leaves:
            return columns
        self.check_shapes(other)
        by_path = {leaf.path: column for leaf, column in zip(other.leaves, columns, strict=True)}
        try:
            return [_retyped(leaf, by_path[leaf.path]) for leaf in self.leaves]
        except ValueError as error:
            raise self._wrong_type(f"{other.origin} or a later one", error) from None

    def columns(
        self, batch: Any, name_of: Callable[[int], str]
    ) -> tuple["Structure", list[Column]]:
        """From a list of samples, or from containers of columns.

        The structure that comes back is this one, unless it takes a wider dtype to hold them all.
        """
        with contextlib.suppress(*_MISFITS):
            return self, list(self._columns(batch))
        wider, pad_fields = self, [leaf.pad_field for leaf in self.leaves if leaf.is_padded]
        for number, sample in enumerate(rows_of(batch)):
            other = Structure.of(sample, name_of(number), pad_fields)
            self.check_shapes(other)
            wider = wider.widened_for(other)
        try:
            return wider, list(wider._columns(batch))
        except _MISFITS as error:
            raise self._wrong_type(f"{name_of(0)} or a later one", error) from None

    def check_shapes(self, other: "Structure") -> None:
        ours, theirs = (
            {(x.path, x.shape, x.is_array) for x in one.leaves} for one in (self, other)
        )
        if paths := {path for path, _, _ in ours ^ theirs}:
            found, wanted = (
                ", ".join([str(x) for x in one.leaves if x.path in paths][:5]) or "nothing there"
                for one in (other, self)
            )
            raise Refusal(
                f"Loader: {other.origin} has {found}, but {self.origin} has {wanted}; every sample "
                f"needs the structure of the first, so name fields that vary in pad_fields="
            )

    def widened_for(self, other: "Structure") -> "Structure":
        """As when the first label was 0, and a later one is 0.5."""
        theirs, leaves = {leaf.path: leaf for leaf in other.leaves}, list(self.leaves)
        for index, leaf in enumerate(leaves):
            if _are_numbers(leaf, theirs[leaf.path]):
                pair = leaf.type_name, theirs[leaf.path].type_name
                leaves[index] = leaf._replace(type_name=np.result_type(*pair).name)
        return self._replace(leaves=tuple(leaves))

    def _wrong_type(self, culprit: str, error: Exception) -> Refusal:
        return Refusal(
            f"Loader: {culprit} does not fit the types of {self.origin}: {error}; give each field "
            f"the same type in every sample"
        )

    def _columns(self, batch: Any) -> Iterator[Column]:
        for leaf, values in zip(self.leaves, _transposed(self.root, batch), strict=True):
            yield _column(leaf, values)


def rows_of(batch: Any) -> list[Any]:
    """The samples in a batch. Tuples and dicts hold columns; a list or an array is one."""
    root, columns = _columns_in(batch)
    return [tree.build(root, iter(row)) for row in zip(*columns, strict=True)]


def first_row(batch: Any) -> Any:
    root, columns = _columns_in(batch)
    return tree.build(root, (column[0] for column in columns))


def row_counts(batch: Any) -> list[int]:
    return [len(column) if isinstance(column, Sized) else 0 for column in _columns_in(batch)[1]]


def _columns_in(batch: Any) -> tuple[Node | None, list[Any]]:
    root, columns = tree.flatten(batch, lambda _, value: isinstance(value, list))
    return root, list(columns.values())


def select(column: Column, chosen: Array) -> Column:
    if isinstance(column, list):
        return [value for value, keep in zip(column, chosen, strict=True) if keep]
    return column[chosen]


def concatenate(parts: list[list[Column]]) -> list[Column]:
    if len(parts) == 1:
        return parts[0]
    return [
        [value for piece in pieces for value in piece]
        if isinstance(pieces[0], list)
        else _joined(pieces)
        for pieces in zip(*parts, strict=True)
    ]


def _joined(arrays: Sequence[Array]) -> Array:
    shape, dtype = (sum(map(len, arrays)), *arrays[0].shape[1:]), np.result_type(*arrays)
    return np.concatenate(
        [convert(one, dtype) if one.dtype != dtype else one for one in arrays],
        out=empty(shape, dtype),
    )


def pad(structure: Structure, columns: list[Column], pad_value: Any) -> list[Column]:
    """The columns with their padding done, followed by the lengths of each padded one."""
    padded, lengths = list(columns), []
    for index, leaf in enumerate(structure.leaves):
        if leaf.is_padded:
            rows = columns[index]
            fill = pad_value.get(leaf.pad_field, 0) if isinstance(pad_value, Mapping) else pad_value
            try:
                fill = padding.as_padding(fill, rows[0].dtype)
            except ValueError as error:
                raise Refusal(f"Loader: pad_value does not suit {leaf}: {error}") from None
            padded[index], sizes = padding.pad(rows, fill, empty)
            lengths.append(sizes)
    return padded + lengths


def _leaf(origin: str, path: Path, value: Any, pad_fields: list[Any]) -> Leaf:
    if isinstance(value, str | bytes) or value is None:
        type_name = "object" if value is None else "str" if isinstance(value, str) else "bytes"
        return Leaf(path, type_name, (), None)
    try:
        check_not_a_table(value)
    except ValueError as error:
        raise Refusal(f"Loader: in {origin}, {error}") from None
    array = np.asarray(from_tensor(value))
    if array.dtype.kind in "OT":
        raise Refusal(
            f"Loader: {origin} has type {type(value).__name__} at {list(path)}; samples are "
            f"arrays, tensors, numbers, str and bytes in tuples, lists and dicts, so convert it"
        )
    type_name = dtypes.type_name(f"Loader: {origin}", array.dtype)
    if pad_fields and array.ndim:
        return Leaf(path, type_name, (None,) * array.ndim, pad_fields[0])
    return Leaf(path, type_name, array.shape, None)


def _are_numbers(*leaves: Leaf) -> bool:
    return all(dtypes.numpy_dtype(leaf.type_name).kind in "biufc" for leaf in leaves)


def _retyped(leaf: Leaf, column: Column) -> Column:
    if leaf.is_array and not isinstance(column, list):
        return convert(column, dtypes.numpy_dtype(leaf.type_name))
    return column


def _transposed(node: Node | None, batch: Any) -> Iterator[Any]:
    if node is None:
        yield batch
        return
    is_samples = isinstance(batch, list)
    if (set(map(len, batch)) if is_samples else {len(batch)}) != {len(node.keys)}:
        raise ValueError(f"a {node.kind} does not have {len(node.keys)} items")
    keys = node.keys if node.kind == "mapping" else range(len(node.keys))
    for key, child in zip(keys, node.children, strict=True):
        yield from _transposed(
            child, [sample[key] for sample in batch] if is_samples else batch[key]
        )


def _column(leaf: Leaf, values: Any) -> Column:
    if not leaf.is_array:
        wanted = {"str": str, "bytes": bytes}.get(leaf.type_name, object)
        if not all(isinstance(value, wanted) for value in values):
            raise TypeError(f"expected {leaf}")
        return list(values)
    dtype = dtypes.numpy_dtype(leaf.type_name)
    if leaf.is_padded:
        rows = [convert(value, dtype) for value in values]
        if any(row.ndim != len(leaf.shape) for row in rows):
            raise ValueError(f"expected {leaf}")
        return rows
    torch = sys.modules.get("torch")
    if torch and isinstance(values, list) and isinstance(values[0], torch.Tensor):
        values = torch.stack(values)
    elif isinstance(values, list) and (stacked := stack_arrays(values)) is not None:
        values = stacked
    # Rows that are slices of records stay as they are: the next copy gathers them anyway.
    array = (
        values if type(values) is np.ndarray and values.dtype == dtype else convert(values, dtype)
    )
    if array.shape[1:] != leaf.shape:
        raise ValueError(f"expected {leaf}")
    return array
