"""The states of readers and loaders. PyTorch's orders are among them if it is installed."""

import dataclasses
import importlib.util
import json
import random
import zlib
from base64 import b64decode, b64encode
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

import shmres
from fuzz.resources import attempt
from fuzz.script import pack, replaced, unpack
from shmres.loader.ranks import Ranks
from shmres.loader.sources.records import _SHORTEST_GATHERED as LONG_RECORD

SAVED = Path(__file__).parents[1] / "saved"


class Stateful:
    """What is in its state is its own business, so it takes any."""

    def state_dict(self):
        return {"calls": 1}

    def load_state_dict(self, state):
        pass


class Dataset(Stateful):
    def __len__(self):
        return 20

    def __getitem__(self, key):
        return {"x": 1.5, "y": np.arange(2)}


class Stream(Stateful):
    def __call__(self, worker, workers):
        return range(20)


class Flawed(Dataset):
    def __getitem__(self, key):
        if key in (1, 6):
            raise ValueError("a bad sample")
        return key


def noisy(worker, workers):
    return (number + random.random() + np.random.random() for number in range(20))


def reader():
    return shmres.FixedLengthRecordReader(["a.bin", "b.bin"], 2)


def gathering():
    """Its records are so long that their indices are shuffled, and there is no pool."""
    source = shmres.FixedLengthRecordReader(["long.bin"], LONG_RECORD)
    return shmres.Loader(source, 2, num_workers=0, shuffle=True, shuffle_buffer=8)


def among(nodes, make):
    """The first of some ranks, which all say what it says, as ranks that are in step would."""
    loader, ranks = make(), Ranks(0, nodes, lambda value: [value] * len(nodes))
    loader._settings = dataclasses.replace(loader._settings, ranks=ranks, job_rank=(0, len(nodes)))
    return loader


def dealt(ranks):
    from torch.utils.data import DistributedSampler

    from shmres.torch import DataLoader

    return DataLoader(range(30), 2, sampler=DistributedSampler(range(30), ranks, 0))


def regroupings():
    """Functions that make a loader, and then one of other ranks."""
    loader = partial(shmres.Loader, batch_size=2, num_workers=0)
    for make in [
        partial(loader, range(31), shuffle=True),
        partial(loader, Flawed(), max_skipped=3),
        lambda: loader(reader(), shuffle=True, shuffle_buffer=8),
        gathering,
    ]:
        yield partial(among, (0, 1), make), make
        yield partial(among, (0, 1), make), partial(among, (0, 1, 2), make)
    if importlib.util.find_spec("torch"):
        yield partial(dealt, 2), partial(dealt, 3)


def loaders():
    """Functions that make one. Most have no workers, which take far longer than a state does."""
    loader = partial(shmres.Loader, batch_size=4, num_workers=0)
    forking = partial(loader, multiprocessing_context="fork")
    yield partial(loader, range(20), shuffle=True)
    yield partial(loader, Dataset(), snapshot_every_n_steps=3)
    yield partial(loader, Stream(), snapshot_every_n_steps=3)
    yield partial(loader, lambda worker, workers: range(20), replay=True)
    yield partial(forking, Stream(), num_workers=2)
    yield partial(loader, noisy)
    yield partial(loader, Flawed(), batch_size=1, max_skipped=3)
    yield partial(among, (0, 1), partial(loader, range(30), shuffle=True))
    yield partial(among, (0, 0), partial(loader, Stream()))
    yield partial(among, (0, 0), gathering)
    yield partial(forking, noisy, num_workers=1, shuffle=True, shuffle_buffer=8)
    yield lambda: loader(reader())
    yield lambda: loader(reader(), shuffle=True, shuffle_buffer=8)
    yield lambda: forking(reader(), shuffle=True, shuffle_buffer=8, num_workers=1)
    if importlib.util.find_spec("torch"):
        import torch

        from shmres.torch import DataLoader

        rows = torch.utils.data.TensorDataset(torch.arange(20))  # Its keys are drawn as arrays.
        yield partial(DataLoader, rows, 4, shuffle=True)
        yield lambda: DataLoader(rows, 4, shuffle=True, generator=torch.Generator())
        yield partial(DataLoader, Dataset(), 4, shuffle=True)
        yield partial(DataLoader, range(20), batch_sampler=[[0, 1], [2], [3, 4]])


def seeds():
    Path("a.bin").write_bytes(bytes(range(30))), Path("b.bin").write_bytes(bytes(10))
    Path("long.bin").write_bytes(bytes(24 * LONG_RECORD))
    with reader() as source:
        source.read_up_to(3)
        made = [(_reader_state, source.serialize_state())] * 2
    for make in loaders():
        with make() as loader:
            for count in (2, None):  # in an epoch, and after one
                list(islice(loader, count))
                made.append((partial(_loader_state, make), loader.state_dict()))
    for before, after in regroupings():
        with before() as first, after() as second:
            list(islice(first, 2))
            second.load_state_dict(plain := first.state_dict())
            list(islice(second, 1))
            made.append((partial(_loader_state, after), plain))
            made += [(partial(_loader_state, one), second.state_dict()) for one in (before, after)]
    for path in sorted(SAVED.glob("loader_states_*.json")):
        make = partial(shmres.Loader, range(1000), 400, num_workers=0, shuffle=True)
        state = json.loads(path.read_text())["dataset shuffled"]["state"]
        made.append((partial(_loader_state, make), state))
    return made


def state(seed, script):
    parse, whole = seed
    return parse(whole, script)


def _reader_state(data, script):
    envelope = unpack(data)
    body, part = unpack(envelope["body"]), "body"
    while script and (part := script.choose(["body"] * 5 + ["its bytes", "envelope"])) == "body":
        body = script.changed_value(body)
    packed = script.changed_bytes(pack(body)) if part == "its bytes" else pack(body)
    envelope |= {"body": packed, "crc32": zlib.crc32(packed)}
    data = pack(script.changed_value(envelope) if part == "envelope" else envelope)
    with reader() as source:
        try:
            source.restore_state(data)
        except shmres.ShmresError:
            assert source.read()[0] == "a.bin:0", "a state that was refused moved the reader"
            return False
        attempt(source.read_up_to, 30), source.stats()
        source.restore_state(source.serialize_state())
    return True


def _with_a_text_changed(plain, script):
    """A rank's position, or the state of a generator."""
    texts = plain["parts"][rank := script.choose(range(len(plain["parts"])))]
    number = script.choose([0] * len(texts) + list(range(len(texts))))
    try:
        changed = script.changed_value(unpack(b64decode(texts[number])))
    except ValueError:  # A pool's marks are no msgpack.
        return plain
    return replaced(plain, ("parts", rank, number), [b64encode(pack(changed)).decode()])


def _loader_state(make, plain, script):
    while script and plain["format"] == 3 and script.choose([True] * 7 + [False]):
        plain = _with_a_text_changed(plain, script)
    while script:
        plain = script.changed_value(plain)
    with make() as loader:
        try:
            loader.load_state_dict(plain)
        except shmres.ShmresError:
            return False
        for _ in range(2):
            attempt(list, loader), loader.state_dict(), loader.stats()
    return True
