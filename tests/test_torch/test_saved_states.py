"""States in saved/ give what they gave in the release that saved them."""

import json
import lzma

import pytest
from loader_sources import Numbers, flat
from support import TESTS
from test_loader.test_saved_states import saved_in

import shmres
from test_torch.comparing import data, random_numbers, seed_all, torch
from test_torch.test_epoch_starts import Rotating
from test_torch.test_resuming import (
    CountsItsCalls,
    Plain,
    ResetsAtItsEnd,
    ResetsAtItsStart,
    Shuffled,
    WithCursor,
)

from shmres.torch import DataLoader  # isort: skip

KEPT = {"num_workers": 2, "persistent_workers": True}
LOADERS = {
    "shuffled": lambda: DataLoader(range(24), 3, True, num_workers=2),
    "seeded": lambda: DataLoader(range(24), 3, True, seed=4),
    "distributed sampler": lambda: DataLoader(
        range(48), 3, sampler=data.DistributedSampler(range(48), 2, 1)
    ),
    "batch sampler": lambda: DataLoader(
        range(24), batch_sampler=data.BatchSampler(data.RandomSampler(range(24)), 3, False)
    ),
    "sampler with state": lambda: DataLoader(
        range(8), sampler=Rotating(), snapshot_every_n_steps=2
    ),
    "dataset with state": lambda: DataLoader(
        CountsItsCalls(24), 3, snapshot_every_n_steps=4, **KEPT
    ),
    "stream": lambda: DataLoader(Plain(30), 3),
    "stream that shuffles": lambda: DataLoader(Shuffled(30), 3, replay=True, **KEPT),
    "stream that resets at its end": lambda: DataLoader(ResetsAtItsEnd(30), 3, **KEPT),
    "stream that resets at its start": lambda: DataLoader(ResetsAtItsStart(30), 3, num_workers=2),
    "stream with a cursor": lambda: DataLoader(WithCursor(30), 3, snapshot_every_n_steps=2),
}
NOISY = {
    "random numbers": lambda: DataLoader(Numbers(24, lambda _: sum(random_numbers())), 3, **KEPT)
}


@pytest.mark.parametrize(
    ("version", "name"), [*((v, name) for v in (2, 3) for name in LOADERS), (3, *NOISY)]
)
def test_a_state_from_the_second_epoch(version, name):
    with lzma.open(TESTS / f"saved/torch_loader_states_{version}.json.xz") as file:
        saved = json.load(file)[name]
    seed_all(7)
    with (LOADERS | NOISY)[name]() as loader:
        loader.load_state_dict(saved["state"])
        assert (saved["state"]["format"], flat(loader)) == (version, saved["rest"])


def test_a_format_1_state_finishes_its_epoch_in_our_own_order():
    saved = saved_in("loader_states_1")["dataset shuffled"]
    loader, twin = DataLoader(range(1000), 16, True), shmres.Loader(range(1000), 16, shuffle=True)
    loader.load_state_dict(saved["state"]), twin.load_state_dict(saved["state"])
    assert flat(loader) == flat(twin)
    torch.manual_seed(0)
    following = flat(loader)
    torch.manual_seed(0)
    assert following == flat(data.DataLoader(range(1000), 16, True))


def test_a_format_2_state_brings_torchs_order_with_it():
    saved = saved_in("loader_states_2")["torch's order"]
    ours = DataLoader(range(1000), 16, True, generator=torch.Generator())
    ours.load_state_dict(saved["state"])
    theirs = data.DataLoader(range(1000), 16, True, generator=torch.manual_seed(3))
    assert saved["delivered"] + flat(ours) == flat(theirs)
