"""The loader's states of every format resume. The files in saved/ must never be remade."""

import json

import pytest
from loader_sources import flat, numbers_loader, strided
from support import TESTS

from shmres import Loader


def saved_in(name):
    return json.loads((TESTS / "saved" / f"{name}.json").read_text())


def loader_for(route, folder):
    if route == "stream":
        return Loader(strided, 16, num_workers=2)
    if route == "pooled stream":
        return Loader(strided, 16, num_workers=2, shuffle=True, shuffle_buffer=100)
    return numbers_loader(route, folder, 1000, 16, num_workers=1)


ROUTES = ["dataset shuffled", "pool", "stream", "pooled stream"]


@pytest.mark.parametrize(
    ("version", "route"), [(version, one) for version in (1, 2, 3) for one in ROUTES[: 1 + version]]
)
def test_a_state_gives_the_rest_of_its_epoch(version, route, tmp_path):
    saved = saved_in(f"loader_states_{version}")[route]
    assert saved["state"]["format"] == version
    with loader_for(route, tmp_path) as loader:
        loader.load_state_dict(saved["state"])
        assert sorted(saved["delivered"] + flat(loader)) == list(range(1000))
