"""Bad samples under DataLoader, `install()` and `shmres run`."""

import functools
import itertools
import subprocess
import sys

import numpy as np
import pytest
from loader_sources import Flawed, Numbers, flat
from PIL import Image
from support import DEADLINE, quick_and_slow

import shmres
from test_torch.comparing import data, installed, outcome, random_numbers, torch
from test_torch.ranking import on_ranks

DataLoader = shmres.torch.DataLoader
pytestmark = pytest.mark.filterwarnings("ignore:Loader.*(is left out|another takes over)")
CUT_SHORT, CRASHES, HANGS = [3, 20, 41], 11, 30


class Photos:
    def __init__(self, folder):
        self.paths = [folder / f"{number}.jpg" for number in range(48)]
        self.flawed = Flawed(folder, crashes=[CRASHES], hangs=[HANGS])
        pixels = np.random.default_rng(0).integers(0, 255, (48, 48, 3), "uint8")
        for number, path in enumerate(self.paths):
            Image.fromarray(pixels).save(path)
            path.write_bytes(path.read_bytes()[: 900 if number in CUT_SHORT else None])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            return np.array(image.convert("RGB")), self.flawed(index)


@pytest.mark.parametrize("ranks", quick_and_slow([2], [1]))
def test_three_epochs_of_damaged_photos_with_a_resume(ranks, tmp_path):
    photos, bad = Photos(tmp_path), sorted([*CUT_SHORT, CRASHES, HANGS])
    options = {"num_workers": 2, "sample_timeout": 0.5, "max_skipped": 5, "distributed": True}

    def run(state):
        with DataLoader(photos, 6, True, seed=1, **options) as loader:
            loader.load_state_dict(state)
            epochs = []
            for steps in (None, None if state else 2):
                epochs.append(flat(labels for _, labels in itertools.islice(loader, steps)))
                torch.distributed.barrier()
            return epochs, loader.state_dict(), loader.stats()["skipped"]

    before = on_ranks([0] * ranks, tmp_path, run, {})
    after = on_ranks([0] * ranks, tmp_path, run, before[0][1])
    first, begun, rest, last = (
        [key for epochs, *_ in job for key in epochs[at]]
        for job in (before, after)
        for at in (0, 1)
    )
    for epoch in (first, begun + rest, last):
        assert sorted(epoch + bad) == list(range(48))
    for *_, skipped in before + after:
        reasons = {one["sample"]: one["reason"] for one in skipped}
        assert sorted(reasons) == bad
        assert "truncated" in reasons[3]
        assert "Segmentation fault" in reasons[CRASHES]
        assert "hanging" in reasons[HANGS]
    assert photos.flawed.tries(CRASHES) == photos.flawed.tries(HANGS) == 3


def test_a_hang_that_passes_leaves_torchs_batches(tmp_path):
    def program(loader, hangs=()):
        flawed = Flawed(tmp_path, hangs=hangs, times=1, make=lambda key: (key, random_numbers()))
        return list(loader(Numbers(64, flawed), 4, True, num_workers=2))

    ours = functools.partial(DataLoader, sample_timeout=0.5, max_skipped=1)
    assert outcome(lambda cls: program(cls, [20]), ours) == outcome(program, data.DataLoader)
    assert Flawed(tmp_path).tries(20) == 1


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_gap_is_filled_only_with_what_the_sampler_gives(batch_size, tmp_path):
    flawed = Flawed(tmp_path, ["a", "e"], ["c"], make=ord)
    options = {"sampler": "acxey", "max_skipped": 3, "num_workers": 1}
    with DataLoader(Numbers(0, flawed), batch_size, **options) as loader:
        assert "".join(chr(int(batch)) for batch in loader) == "xxxxy"
        assert sorted(one["sample"] for one in loader.stats()["skipped"]) == ["a", "c", "e"]


def test_a_fatal_sample_that_two_workers_meet_is_left_out_by_both(tmp_path):
    options = {"sampler": [0, 5, 1, 5, 2, 3], "max_skipped": 1, "num_workers": 2}
    assert flat(DataLoader(Numbers(6, Flawed(tmp_path, crashes=[5])), 2, **options)) == [0, 1, 2, 3]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_bad_last_batch_is_filled_after_a_resume(ranks, tmp_path):
    def make(count, rank):
        sampler = data.DistributedSampler(range(12), count, rank, shuffle=False)
        return DataLoader(
            Numbers(12, Flawed(tmp_path, [10, 11])), 2, sampler=sampler, max_skipped=2
        )

    first, second = make(1, 0), make(ranks, ranks - 1)
    list(itertools.islice(first, 5)), second.load_state_dict(first.state_dict())
    assert flat(second) == [8]


def test_install_gives_its_limits_to_every_loader_that_can_take_them(tmp_path):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(range(3))

    flawed = Flawed(tmp_path, [1], [2])
    with installed():
        shmres.torch.install(max_skipped=2), shmres.torch.install()
        loader = data.DataLoader(Numbers(6, flawed), 3, num_workers=1)
        assert flat(loader) == flat(loader) == [0, 3, 4, 5]
        for cls in (data.DataLoader, DataLoader):
            assert flat(cls(Numbers(2, flawed), 2)) == [0]
            assert flat(cls(Stream(), num_workers=1)) == [0, 1, 2]
        with pytest.raises(ValueError, match="corrupt"):
            list(DataLoader(Numbers(2, flawed), max_skipped=0))
    assert flawed.tries(2) == 3
    with pytest.raises(ValueError, match="corrupt"):
        list(DataLoader(Numbers(2, flawed)))


@pytest.mark.slow
def test_shmres_run_passes_its_limits_on(tmp_path):
    (tmp_path / "train.py").write_text(
        "import time, torch\n"
        "class Data(list):\n"
        "    def __getitem__(self, key):\n"
        "        return time.sleep(99 * (key == 1)) or 6 // (key - 2)\n"
        "print(*torch.utils.data.DataLoader(Data(range(4)), 4, num_workers=1,\n"
        "                                   multiprocessing_context='fork'))\n"
    )

    def run(*options):
        command = [sys.executable, "-m", "shmres", "run", *options, tmp_path / "train.py"]
        return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)

    assert run("--sample-timeout", ".3", "--max-skipped", "2").stdout == "tensor([-3,  6])\n"
    assert run("--sample-timeout", "nan").returncode == 2


def test_collation_that_asks_torch_for_shared_memory_gets_the_arena():
    def collate(samples):  # as PyG's and MONAI's do
        batch = torch.utils.data._utils.collate.collate_tensor_fn(samples)
        return batch, batch.is_shared()

    for size in (4, 100_000):
        rows = torch.arange(2.0 * size).view(2, size)
        ((batch, is_in_dev_shm),) = DataLoader(rows, 2, num_workers=1, collate_fn=collate)
        assert (torch.equal(batch, rows), is_in_dev_shm) == (True, False)
