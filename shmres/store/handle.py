"""ResourceHandle: a resource's name as a value."""

import dataclasses
import enum
import math
import re
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import msgpack

from shmres.errors import InvalidArgumentError

if TYPE_CHECKING:
    from google.protobuf.message import Message

_FORMAT = 1
_MAX_RANK = 254

DataType = enum.IntEnum(
    "DataType",
    "invalid float32 float64 int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8 "
    "qint32 bfloat16 qint16 quint16 uint16 complex128 float16 resource variant uint32 uint64 "
    "float8_e5m2 float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz int4 uint4 "
    "int2 uint2 float4_e2m1fn",
    start=0,
)
"""TensorFlow's numbers for dtypes."""


class DtypeAndShape(NamedTuple):
    dtype: DataType
    shape: tuple[int, ...] | None
    """None if the rank is unknown; an unknown dimension is -1."""


@dataclasses.dataclass(frozen=True)
class ResourceHandle:
    """Names a resource, for `shmres.attach`. It keeps nothing alive.

    >>> steps = shmres.Variable(7)
    >>> data = steps.handle.serialize()  # bytes, to send to another process
    >>> int(shmres.attach(shmres.ResourceHandle.parse(data)).read())
    7

    `device` is the host that made the resource. `hash_code` and `maybe_type_name` tell its kind,
    with the values that TensorFlow uses.
    """

    ANONYMOUS_NAME: ClassVar[str] = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"
    """As a `shared_name`, asks for a fresh private name, as the empty string does."""

    device: str = ""
    container: str = ""
    name: str = ""
    hash_code: int = 0
    maybe_type_name: str = ""
    dtypes_and_shapes: tuple[DtypeAndShape, ...] = ()

    def __post_init__(self) -> None:
        try:
            for text in (self.device, self.container, self.name, self.maybe_type_name):
                str.encode(text)
            if not (isinstance(self.hash_code, int) and 0 <= self.hash_code < 2**64):
                raise ValueError(f"hash_code {self.hash_code!r} is not a 64-bit unsigned integer")
            entries = tuple(_checked_entry(*entry) for entry in self.dtypes_and_shapes)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"not a valid ResourceHandle: {error}") from None
        object.__setattr__(self, "hash_code", int(self.hash_code))
        object.__setattr__(self, "dtypes_and_shapes", entries)

    def serialize(self) -> bytes:
        """Bytes that `ResourceHandle.parse` reads, in this release and every later one."""
        return msgpack.packb({"format": _FORMAT, **vars(self)})

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """The handle that `serialize` wrote."""
        try:
            fields = dict(msgpack.unpackb(data))
            version = fields.pop("format")
            if version == _FORMAT:
                return cls(**fields)
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"these bytes did not come from ResourceHandle.serialize(): {error!r}"
            ) from None
        raise InvalidArgumentError(
            f"this handle has format {version!r}, and this release of shmres reads format "
            f"{_FORMAT}; upgrade shmres"
        )

    def as_proto(self) -> "Message":
        """A message wire-compatible with TensorFlow's ResourceHandleProto. Needs `protobuf`."""
        from shmres.store import handle_proto

        return handle_proto.to_message(vars(self))

    @classmethod
    def from_proto(cls, message_or_bytes: "Message | bytes") -> Self:
        """The handle in a ResourceHandleProto, ours or TensorFlow's. Needs `protobuf`."""
        from shmres.store import handle_proto

        return cls(**handle_proto.to_fields(message_or_bytes))

    def debug_string(self) -> str:
        """The text that TensorFlow prints for a handle."""
        entries = ",".join(
            f"DType enum: {dtype:d}, Shape: {_shape_text(shape)}"
            for dtype, shape in self.dtypes_and_shapes
        )
        return (
            f"device: {self.device} container: {self.container} name: {self.name} "
            f"hash_code: 0x{self.hash_code:X} maybe_type_name {_demangled(self.maybe_type_name)}, "
            f"dtype and shapes : [ {entries} ]"
        )


def _checked_entry(dtype: int, shape: tuple[int, ...] | None) -> DtypeAndShape:
    if shape is not None:
        shape = tuple(shape)
        if len(shape) > _MAX_RANK:
            raise ValueError(f"rank {len(shape)} is above {_MAX_RANK}")
        if not all(isinstance(size, int) and -1 <= size < 2**63 for size in shape):
            raise ValueError(f"shape {shape} has a size that is neither -1 nor a count")
        if -1 not in shape and math.prod(shape) >= 2**63:
            raise ValueError(f"shape {shape} has more elements than int64 can count")
        shape = tuple(map(int, shape))
    return DtypeAndShape(DataType(dtype), shape)


def _shape_text(shape: tuple[int, ...] | None) -> str:
    if shape is None:
        return "<unknown>"
    return "[" + ",".join("?" if size == -1 else str(size) for size in shape) + "]"


def _demangled(type_name: str) -> str:
    """`N3foo3BarE` as `foo::Bar`. Any other text is kept."""
    if not (type_name.startswith("N") and type_name.endswith("E")):
        return type_name
    parts, at, length = [], 1, re.compile("[1-9][0-9]{0,3}")
    while match := length.match(type_name, at):
        at = match.end() + int(match[0])
        parts.append(type_name[match.end() : at])
    return "::".join(parts) if parts and at == len(type_name) - 1 else type_name
