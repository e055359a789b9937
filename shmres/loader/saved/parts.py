"""One rank's part of a state: its position, with each field by name, in one text.

A state thus always has the same keys, as `torch.distributed.checkpoint` needs.
"""

import functools
import types
import typing
from collections.abc import Sequence
from typing import Any, NamedTuple

from shmres.loader import packing
from shmres.loader.generators import Saved, Seeds
from shmres.loader.log import Log
from shmres.loader.orders import keys
from shmres.loader.own_states import States
from shmres.loader.place import Lead, Opening, Place, Snapshot
from shmres.loader.position import Cursor, Keys, Marks, Position, SamplerPlace, Span
from shmres.loader.skipping import Skip


class Saver(NamedTuple):
    """Of a loader that is private to its rank."""

    ranks: int = 0
    """Of its job, or of its DistributedSampler. 0 if the state does not say."""
    dealt_order: str = ""
    is_in_order: bool = True


class Part(NamedTuple):
    position: Position
    types: dict[str, str] | None = None
    """Of the first batch's columns. None if the state does not say."""
    skips: tuple[Skip, ...] = ()
    saver: Saver = Saver()


_RECORDS = {Part, Saver, Skip, Position, Span, Marks, SamplerPlace, Cursor}
_RECORDS |= {Place, Opening, Lead, Snapshot, Seeds}


def pack(part: Part) -> tuple[Any, ...]:
    """The states of generators follow the text as they are, and so do the user's own objects."""
    return packing.pack(part, _simplified)


def unpack(packed: Sequence[Any]) -> Part:
    part: Part = _rebuilt(Part, packing.unpack(packed))
    return part


def _simplified(value: Any) -> Any:
    cls = type(value)
    if cls is Marks and value.bits:  # They are text already, which would be encoded again.
        value = value._replace(bits=packing.Apart(value.bits))
    if cls is Position and value.spare is not None:
        value = value._replace(spare=packing.as_plain(spare := keys.each(value.spare)) or spare)
    if cls in _RECORDS:
        defaults, pairs = cls._field_defaults, zip(cls._fields, value, strict=True)
        return {name: one for name, one in pairs if one is not defaults.get(name, cls)}
    if cls is Saved:
        return {name: packing.Apart(text) for name, text in value.items()}
    if cls is States:
        return value.opened()
    if cls is Keys:
        return keys.packed(value)
    if cls is Log:
        return [[_as_list(batch), numbers] for batch, numbers in value]
    return value


def _as_list(batch: Any) -> Any:
    if type(batch) is list:
        return [key.tolist() if hasattr(key, "tolist") else key for key in batch]
    return batch.tolist() if hasattr(batch, "tolist") else batch


def _rebuilt(kind: Any, plain: Any) -> Any:
    """It trusts nothing, and raises one of Python's own errors for what is not of that type."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if plain is None else _rebuilt(arguments[0], plain)
    if origin is tuple:
        return tuple(_rebuilt(arguments[0], one) for one in plain)
    if origin is dict or kind is Saved:
        texts = {_rebuilt(str, name): _rebuilt(str, text) for name, text in plain.items()}
        return (origin or kind)(texts)
    if kind in _RECORDS:
        return kind(**{name: _rebuilt(_fields_of(kind)[name], one) for name, one in plain.items()})
    if kind is Any:
        return plain
    if kind is States:
        return States.of(plain)
    if kind is Keys:
        return keys.unpacked(plain)
    if kind is Log:
        return Log((batch, numbers) for batch, numbers in plain)
    if type(plain) is not kind or (kind is int and not 0 <= plain < 2**63):
        raise ValueError(f"a {type(plain).__name__} is out of place, or out of range")
    return plain


_fields_of = functools.cache(typing.get_type_hints)
