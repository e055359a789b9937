"""Writing resources to a checkpoint."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

from xxhash import xxh3_64_intdigest as checksum

from shmres._core.base.transfer import BLOCK, Meter, Sink, start_writeback
from shmres._core.base.waiting import deadline_after
from shmres.checkpoint.files import FilePath, explained, locate, replacing
from shmres.checkpoint.format import HEADER_BYTES, Entry, read_block, write_manifest
from shmres.errors import InvalidArgumentError
from shmres.store.access import attributes_of, kind_of, label_of
from shmres.store.resource import Resource

Resources = Mapping[str, Resource] | Iterable[Resource]

_WRITEBACK = 16 << 20


def save(path: FilePath, resources: Resources, *, timeout: float | None = None) -> None:
    """Write resources to a file, for `restore`: a dict of them, or a list to key by `shared_name`.

    Others may go on using them. Each is saved as of one moment, one after another in the order
    given. `timeout` is the seconds to wait for each while another process is busy or stopped in it.

    If this fails, or the process is killed, any earlier file at `path` stays whole.
    """
    save_metered(path, resources, timeout, Meter())


def save_metered(path: FilePath, resources: Resources, timeout: float | None, meter: Meter) -> None:
    """The meter counts each byte twice: into the page cache, and on its way to the disk."""
    target, label = locate(path)
    keyed = _keyed(label, resources)
    deadline_after(timeout, label)
    meter.total = 2 * sum(kind_of(one).saved_bytes(one) for one in keyed.values())
    with explained(f"{label} was not written"), replacing(target) as file:
        fd = file.fileno()
        sink = Sink(fd, meter)
        sink.write(bytes(HEADER_BYTES))
        entries = [_write(key, resource, sink, timeout) for key, resource in keyed.items()]
        # The rest is slow, so it is left until no resource is held still or waiting its turn.
        meter.total = 2 * sink.flush()
        entries = [entry._replace(checksum=_read_back(fd, entry, meter)) for entry in entries]
        write_manifest(file, entries)


def _write(key: str, resource: Resource, sink: Sink, timeout: float | None) -> Entry:
    kind, start = kind_of(resource), sink.flush()
    state = kind.save(resource, sink, timeout)
    names = kind.name, resource.container, resource.shared_name
    return Entry(key, *names, attributes_of(resource), state, start, sink.flush() - start, 0)


def _read_back(fd: int, entry: Entry, meter: Meter) -> int:
    """The checksum of an entry's data, worked out while the disk is busy with it."""
    sums, buffer = bytearray(), memoryview(bytearray(BLOCK))
    end = entry.offset + entry.length
    for offset in range(entry.offset, end, BLOCK):
        if (offset - entry.offset) % _WRITEBACK == 0:
            start_writeback(fd, offset, _WRITEBACK)
        sums += read_block(fd, block := buffer[: end - offset], offset)
        meter.done += len(block)
    return checksum(sums)


def _keyed(label: str, resources: Any) -> dict[str, Resource]:
    if isinstance(resources, Resource) or not isinstance(resources, Iterable):
        raise InvalidArgumentError(
            f"resources must be a dict or a list of them, not {resources!r} [{label}]"
        )
    if isinstance(resources, Mapping):
        pairs = list(resources.items())
    else:
        pairs = []
        for one in resources:
            pairs.append((getattr(one, "shared_name", ""), one))
            if not isinstance(one, Resource):  # It may be a whole dataset, given by mistake.
                break
    for key, resource in pairs:
        if not isinstance(key, str):
            raise InvalidArgumentError(f"each key must be a string, not {key!r} [{label}]")
        if not isinstance(resource, Resource):
            raise InvalidArgumentError(
                f"{label} can hold shmres's resources, not this "
                f"{type(resource).__name__}; put an array in a Variable, give a CachedDataset's "
                f".cache, and save a loader's state_dict() with your model"
            )
        if not kind_of(resource).holds_data:
            raise InvalidArgumentError(
                f"{label} cannot hold {label_of(resource)}, which has no data to save; leave it out"
            )
    for what, names, remedy in [
        (
            "resource",
            [f"{r.shared_name!r} in container {r.container!r}" for _, r in pairs],
            "give it once",
        ),
        ("key", [repr(key) for key, _ in pairs], "give a dict, with a key for each"),
    ]:
        if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
            raise InvalidArgumentError(f"the {what} {repeated[0]} comes twice; {remedy} [{label}]")
    return dict(pairs)
