"""Checkpoints and persistent segments, damaged under checksums that are right."""

import io
import os
import struct
import tarfile
import zlib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from xxhash import xxh3_64_intdigest as checksum

import shmres
from fuzz import resources
from fuzz.script import pack, unpack
from shmres._core.base.transfer import BLOCK
from shmres.checkpoint.format import HEADER_BYTES, read_manifest
from shmres.cli import inventory
from shmres.store.access import kind_of, segment_of
from shmres.store.identity import DIRECTORY, Identity

SAVED = Path(__file__).parents[1] / "saved"
PAGE, LINE = 4096, 64
SPEC_BYTES, LAST_MEMBER, SPEC_CRC, SPEC = 20, 24, 28, 256  # places in a segment


def checkpoint_seeds():
    """The entry and the data of each resource."""
    made = resources.fresh()
    shmres.save("fresh.ckpt", [one for one in made if kind_of(one).holds_data])
    for one in made:
        one.destroy()
    seeds = []
    for path in [Path("fresh.ckpt"), *sorted(SAVED.glob("*.ckpt"))]:
        data = path.read_bytes()
        for entry in read_manifest(io.BytesIO(data), path.name):
            if all(map(os.path.exists, entry.attributes.get("files", ()))):
                seeds.append((entry, data[entry.offset :][: entry.length]))
    return seeds


def checkpoint(seed, script):
    Path("it.ckpt").write_bytes(_changed_checkpoint(*seed, script))
    try:
        restored = shmres.restore("it.ckpt", container="fuzz", allow_pickle=True)
    except shmres.ShmresError:
        return False
    for resource in restored.values():
        # A table is only kept safe: to see that no key has changed, it would have to hash them all.
        if hasattr(resource._core, "check") and not hasattr(resource, "lookup"):
            resource._core.check()
        resources.use(resource)
        resource.destroy()
    return True


def _changed_checkpoint(entry, body, script):
    fields = entry._asdict()
    while (part := _next_part(script, ["body", "attributes", "state"] * 6 + ["frame"])) != "frame":
        if part == "body":
            body = script.changed_bytes(body)
        else:
            fields[part] = script.changed_value(fields[part])
    sums = [checksum(body[start : start + BLOCK]) for start in range(0, len(body), BLOCK)]
    fields |= {"offset": HEADER_BYTES, "length": len(body), "checksum": checksum(_words(*sums))}
    part = _next_part(script, ["manifest", "manifest", "its bytes", "header"])
    plain = {"resources": (fields,)}
    manifest = pack(script.changed_value(plain) if part == "manifest" else plain)
    manifest = script.changed_bytes(manifest) if part == "its bytes" else manifest
    numbers = _words(2, HEADER_BYTES + len(body), len(manifest), checksum(manifest), 0, 0)
    header = b"\x89shmckp\n" + (script.changed_bytes(numbers) if part == "header" else numbers)
    return header + _words(checksum(header)) + body + manifest


class Image(NamedTuple):
    """A segment, which is mostly zeroes."""

    size: int
    pages: dict[int, bytes]
    """Those that are not, by offset."""
    lines: list[list[int]]
    """For each of those, where its cache lines start that are not zeroes, or follow one such."""

    @classmethod
    def of(cls, data):
        padded = np.frombuffer(data + bytes(-len(data) % PAGE), "u1")
        is_used = padded.reshape(-1, PAGE // LINE, LINE).any(axis=2)
        is_used[:, 1:] |= is_used[:, :-1].copy()
        is_used[0, 1:] = False  # The spec has a checksum, and is changed as a value.
        used = np.flatnonzero(is_used.any(axis=1)).tolist()
        pages = {page * PAGE: data[page * PAGE :][:PAGE] for page in used}
        return cls(len(data), pages, [(np.flatnonzero(is_used[n]) * LINE).tolist() for n in used])


def segment_seeds():
    files = []
    for resource in resources.fresh():
        segment_of(resource).make_persistent()
        files.append(_path(resource.container, resource.shared_name).read_bytes())
        resource.destroy()
    for path in sorted(SAVED.glob("*.tar.xz")) if os.sysconf("SC_PAGE_SIZE") == PAGE else ():
        with tarfile.open(path) as archive:
            files += [archive.extractfile(one).read() for one in archive if one.name != "reader"]
    return list(map(Image.of, files))


def segment(image, script):
    size, pages = _changed_segment(image, script)
    path = _path("fuzz", "it")
    with path.open("xb", buffering=0) as file:
        for start, page in pages.items():
            os.pwrite(file.fileno(), page, start)
        file.truncate(size)
    try:
        # Reading every process's mappings would be most of the work.
        with mock.patch.object(inventory, "_holders", return_value=defaultdict(set)):
            (listing,) = inventory.survey()
        listing.line(listing, 1), shmres.list_resources()
        try:
            resource = shmres.attach("it", container="fuzz")
        except shmres.ShmresError:
            return False
        resources.use(resource)
        resource.destroy()
        return True
    finally:
        path.unlink(missing_ok=True)


def _changed_segment(image, script):
    size, pages = image.size, {start: bytearray(page) for start, page in image.pages.items()}
    while part := _next_part(script, ["word"] * 12 + ["spec"] * 4 + ["line", "any", "size"], ""):
        if part == "size":
            size = script.choose(range(0, image.size + 2 * PAGE, 32))
        elif part == "spec":
            change_spec(pages[0], script.changed_value)
        elif part == "any":
            page = pages.setdefault(script.choose(range(0, image.size, PAGE)), bytearray(PAGE))
            script.change_number(page, script.choose(range(0, len(page), 4)), [0])
        else:
            start, lines = script.choose(list(zip(image.pages, image.lines, strict=True)))
            page, line = pages[start], script.choose(lines)
            if part == "line":
                page[line : line + LINE] = script.choose([b"\0", b"\xff"]) * LINE
            else:
                place = line + script.choose(range(0, LINE, 4))
                script.change_number(page, place, range(0, len(page), 4))
    return size, pages


def change_spec(page, change):
    (length,) = struct.unpack_from("I", page, SPEC_BYTES)
    try:
        spec = unpack(page[SPEC:][:length])
    except ValueError:  # Its length has been changed.
        return
    if len(packed := pack(change(spec))) <= PAGE - SPEC:
        page[SPEC : SPEC + len(packed)] = packed
        struct.pack_into("I", page, SPEC_BYTES, len(packed))
        struct.pack_into("I", page, SPEC_CRC, zlib.crc32(packed))


def _next_part(script, parts, at_end="frame"):
    return script.choose(parts) if script else at_end


def _words(*numbers):
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def _path(container, name):
    return Path(DIRECTORY, Identity(container, name).file_name)
