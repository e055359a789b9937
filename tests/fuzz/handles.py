"""Handles, as `serialize()` writes them and as TensorFlow's protocol buffers."""

import contextlib
from pathlib import Path

import shmres
from fuzz import resources
from fuzz.script import pack, unpack
from shmres import ResourceHandle


def seeds():
    saved = ResourceHandle.parse(
        (Path(__file__).parents[1] / "saved/handle_1.msgpack").read_bytes()
    )
    made = resources.fresh()
    handles = [saved, *{(one.handle.hash_code, type(one)): one.handle for one in made}.values()]
    handles.append(ResourceHandle(name="n", dtypes_and_shapes=[(1, None), (9, (-1, 2))]))
    for one in made:
        one.destroy()
    return [(one, form) for one in handles for form in ("fields", "bytes", "proto")]


def handle(seed, script):
    original, form = seed
    data = original.as_proto().SerializeToString() if form == "proto" else original.serialize()
    while script:
        if form == "fields":
            data = pack(script.changed_value(unpack(data)))
        else:
            data = script.changed_bytes(data)
    try:
        parsed = (ResourceHandle.from_proto if form == "proto" else ResourceHandle.parse)(data)
    except shmres.InvalidArgumentError:
        return False
    assert ResourceHandle.parse(parsed.serialize()) == parsed
    assert ResourceHandle.from_proto(parsed.as_proto()) == parsed
    hash(parsed), parsed.debug_string()
    with contextlib.suppress(shmres.NotFoundError, shmres.InvalidArgumentError):
        raise AssertionError(f"it found {shmres.attach(parsed)}, though nothing is live")
    return True
