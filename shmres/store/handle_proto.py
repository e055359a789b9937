"""A handle's fields to and from the wire format of TensorFlow's ResourceHandleProto."""

from typing import Any

from shmres.errors import InvalidArgumentError

try:
    from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory
except ImportError as error:
    error.add_note("as_proto() and from_proto() need the proto extra: pip install protobuf")
    raise

# Fields as (number, name, type). A type in brackets is repeated.
_MESSAGES = {
    "Dim": [(1, "size", "int64")],
    "Shape": [(2, "dim", "[Dim]"), (3, "unknown_rank", "bool")],
    "DtypeAndShape": [(1, "dtype", "int32"), (2, "shape", "Shape")],
    "ResourceHandleProto": [
        (1, "device", "string"),
        (2, "container", "string"),
        (3, "name", "string"),
        (4, "hash_code", "uint64"),
        (5, "maybe_type_name", "string"),
        (6, "dtypes_and_shapes", "[DtypeAndShape]"),
    ],
}


def _define_message() -> Any:
    """Defined at run time in a pool of its own, to suit any protobuf and clash with no one."""
    file = descriptor_pb2.FileDescriptorProto(
        name="handle.proto", package="shmres", syntax="proto3"
    )
    for message_name, fields in _MESSAGES.items():
        definition = file.message_type.add(name=message_name)
        for number, name, declared in fields:
            field, kind = definition.field.add(number=number, name=name), declared.strip("[]")
            field.label = field.LABEL_OPTIONAL if kind == declared else field.LABEL_REPEATED
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".shmres.{kind}"
            else:
                field.type = field.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("shmres.ResourceHandleProto"))


_ResourceHandleProto = _define_message()


def to_message(fields: dict[str, Any]) -> message.Message:
    entries = [
        {
            "dtype": dtype,
            "shape": {
                "dim": [{"size": size} for size in shape or ()],
                "unknown_rank": shape is None,
            },
        }
        for dtype, shape in fields["dtypes_and_shapes"]
    ]
    proto: message.Message = _ResourceHandleProto(**(fields | {"dtypes_and_shapes": entries}))
    return proto


def to_fields(source: message.Message | bytes) -> dict[str, Any]:
    data = source.SerializeToString() if isinstance(source, message.Message) else source
    try:
        proto = _ResourceHandleProto.FromString(data)
    except (message.DecodeError, TypeError, UnicodeDecodeError) as error:
        raise InvalidArgumentError(f"not a ResourceHandleProto: {error}") from None
    fields = {name: getattr(proto, name) for _, name, _ in _MESSAGES["ResourceHandleProto"]}
    fields["dtypes_and_shapes"] = [
        (entry.dtype, None if entry.shape.unknown_rank else [dim.size for dim in entry.shape.dim])
        for entry in proto.dtypes_and_shapes
    ]
    return fields
