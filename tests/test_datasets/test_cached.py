"""CachedDataset makes each sample once."""

import collections
import copy
import functools
import io
import os
import pickle
import threading

import numpy as np
import pytest
from support import DEADLINE, FORK, START_METHODS, Child, segment_paths, started, until_stat

import shmres
from shmres import InvalidArgumentError

CachedDataset = functools.partial(shmres.CachedDataset, check=False)  # which makes some twice
MB = 1 << 20


class Counted:
    """It notes in a file each sample that it makes, in whichever process."""

    classes = ("cat", "dog")

    def __init__(self, log, length=120):
        self.log, self.length = log, length
        log.touch()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        number = range(self.length)[index]
        with open(self.log, "a") as file:
            file.write(f"{number}\n")
        return np.full(10_000, number, "uint8"), number

    def made(self):
        return collections.Counter(map(int, self.log.read_text().split()))


class Batched(Counted):
    def __getitems__(self, indices):
        self.batches = [*getattr(self, "batches", []), indices]
        return [self[index] for index in indices]


@pytest.fixture(params=[Counted, Batched])
def source(request, tmp_path):
    return request.param(tmp_path / "log")


ONCE = dict.fromkeys(range(120), 1)


def run_epochs(loader, epochs=3):
    for _ in range(epochs):
        seen = []
        for images, labels in loader:
            assert (np.asarray(images) == np.asarray(labels)[:, None]).all()
            seen += labels.tolist()
        assert sorted(seen) == list(range(120))


def ours(dataset, **options):
    return shmres.Loader(dataset, batch_size=8, num_workers=3, **options)


def torchs(dataset):
    return pytest.importorskip("torch").utils.data.DataLoader(dataset, 8, True, num_workers=3)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("loader", [ours, torchs])
def test_three_epochs_with_three_workers_make_each_sample_once(source, loader):
    run_epochs(loader(CachedDataset(source, 4 * MB)))
    assert source.made() == ONCE


def read_all(dataset):
    return [label for _, label in dataset]


@pytest.mark.parametrize("method", START_METHODS)
def test_it_reaches_a_child_with_its_samples(method, tmp_path):
    dataset = CachedDataset(Counted(tmp_path / "log"), 4 * MB)
    dataset[3]
    assert Child(read_all, dataset, method=method).result() == read_all(dataset) == list(range(120))
    assert dataset.made() == ONCE


def test_two_ranks_that_share_a_name_make_each_sample_once(source):
    barrier = FORK.Barrier(2)

    def rank():
        dataset = CachedDataset(source, 4 * MB, shared_name="train")
        barrier.wait(DEADLINE)
        with ours(dataset, seed=0) as loader:  # The same order, so that they always collide.
            run_epochs(loader)
        barrier.wait(DEADLINE)

    for child in [Child(rank), Child(rank)]:
        child.result()
    assert source.made() == ONCE


def test_when_half_fit_nearly_half_of_later_reads_hit(source):
    dataset = CachedDataset(source, 120 * 10_000 // 2)
    with ours(dataset) as loader:
        run_epochs(loader)
    later_misses = source.made().total() - 120
    assert 0.45 <= 1 - later_misses / 240 <= 0.5
    assert dataset.stats()["evictions"] == 0


def test_a_later_run_finds_what_persists_unless_the_length_or_the_version_differs(source):
    options = {"max_bytes": 4 * MB, "shared_name": "it", "version": "v1"}
    Child(lambda: read_all(CachedDataset(source, **options, persist=True))).result()
    with CachedDataset(source, **options) as dataset:
        assert (dataset.created, read_all(dataset), source.made()) == (False, list(ONCE), ONCE)
    with pytest.raises(InvalidArgumentError, match=r"version='v1' \(not 2\)"):
        CachedDataset(source, **options | {"version": 2})
    with pytest.raises(InvalidArgumentError, match=r"length=120 \(not 2\)"):
        CachedDataset([1, 2], **options)
    dataset = CachedDataset([1, 2], **options, if_exists="replace")
    assert list(dataset) == [1, 2]
    dataset.destroy()
    assert segment_paths() == []


def test_a_restored_cache_serves_the_same_constructor(source, tmp_path):
    with CachedDataset(source, 4 * MB, version=1, shared_name="it") as dataset:
        read_all(dataset), shmres.save(tmp_path / "file", [dataset.cache])
    with shmres.restore(tmp_path / "file", allow_pickle=True)["it"]:
        assert read_all(CachedDataset(source, 4 * MB, version=1, shared_name="it")) == list(ONCE)
    assert source.made() == ONCE


def brighten(sample):
    sample[0][:] += 1
    return sample


def test_the_transform_runs_at_each_read_on_a_copy(source):
    dataset = CachedDataset(source, MB, transform=brighten)
    assert [dataset[index][0][0] for index in (119, -1, np.int16(119))] == [120] * 3
    assert (source.made(), list(dataset.cache)) == ({119: 1}, [119])
    for index in (120, -121):
        with pytest.raises(IndexError):
            dataset[index]


class Rows(list):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize("max_bytes", [32_768, MB], ids=["few fit", "all fit"])
@pytest.mark.parametrize("read", [list, lambda dataset: dataset.__getitems__(range(20))])
def test_a_transform_in_place_does_not_reach_the_datasets_own_samples(max_bytes, read):
    rows = Rows((np.zeros(4000, "uint8"), 0) for _ in range(20))
    dataset = CachedDataset(rows, max_bytes, transform=brighten)
    assert [image[0] for _ in range(3) for image, _ in read(dataset)] == [1] * 60
    assert not any(image.any() for image, _ in rows)


def test_a_deep_copy_has_a_cache_of_its_own():
    train = CachedDataset(["a", "b"], MB, transform=str.upper, version=3, shared_name="train")
    train[0]
    other = copy.deepcopy(train)
    other.dataset[:] = "x", "y"
    assert (list(other), list(train)) == (["X", "Y"], ["A", "B"])
    assert (other.cache.max_bytes, other.container) == (MB, train.container)


def test_setting_an_attribute_of_the_dataset_is_refused(source):
    dataset = CachedDataset(source, MB)
    with pytest.raises(AttributeError, match=r"'classes' is the dataset's.* a new CachedDataset"):
        dataset.classes = ("bird",)
    dataset.transform, dataset.note = len, "mine"
    assert (dataset.classes, dataset[0], dataset.note) == (("cat", "dog"), 2, "mine")


class Formula:
    """Like many datasets, it takes any number and checks none."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return f"{index}.jpg"

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def test_how_an_index_was_spelt_does_not_change_what_later_reads_get():
    dataset = CachedDataset(Formula(), MB)
    dataset[-1], dataset[True], dataset.__getitems__([-2, False])
    assert list(dataset) == [f"{index}.jpg" for index in range(10)]


def test_a_mappings_negative_keys_are_keys_of_their_own():
    dataset = CachedDataset({-1: "unlabelled", 0: "cat", 1: "dog"}, MB)
    assert dataset[-1] == "unlabelled"
    with pytest.raises(KeyError):
        dataset[2]


def test_an_index_of_several_samples_is_refused_even_if_it_has_just_one():
    torch = pytest.importorskip("torch")
    dataset = CachedDataset(torch.eye(3), MB)
    for index in (torch.tensor([1]), np.array([1]), [0, 1], slice(2)):
        with pytest.raises(TypeError, match="one sample at a time"):
            dataset[index]
    assert dataset[torch.tensor(1)].tolist() == dataset[1].tolist() == [0, 1, 0]


def test_other_attributes_are_the_datasets(source):
    dataset = shmres.CachedDataset[tuple](source, MB)
    for one in (dataset, pickle.loads(pickle.dumps(dataset)), copy.copy(dataset)):
        assert (one.classes, len(one), one.handle) == (("cat", "dog"), 120, dataset.cache.handle)
        assert hasattr(one, "__getitems__") == isinstance(source, Batched)
        assert not hasattr(one, "set_epoch")


def test_a_batch_asks_the_dataset_only_for_its_misses(tmp_path):
    dataset = CachedDataset(Batched(tmp_path / "log"), MB, transform=brighten)
    dataset[2]
    samples = dataset.__getitems__([1, 2, 3, 1, -1])
    assert [image[0] - 1 for image, _ in samples] == [1, 2, 3, 1, 119]
    assert dataset.batches == [[1, 3, 119]]


def test_a_batch_makes_the_rest_before_it_waits_for_anothers_sample(tmp_path):
    dataset, go_on = CachedDataset(Batched(tmp_path / "log"), MB), threading.Event()
    started(lambda: dataset.cache.get_or_compute(1, lambda: go_on.wait(DEADLINE) and "theirs"))
    batch = started(lambda: dataset.__getitems__([0, 1, 2]))
    until_stat(dataset, "waits_pending", 1)
    assert sorted(dataset.cache) == [0, 2]
    go_on.set()
    assert (batch.result(DEADLINE)[1], dataset.batches) == ("theirs", [[0, 2]])


class Numbers(list):
    def __getitems__(self, indices):
        return [1 / self[index] for index in indices]


@pytest.mark.parametrize("max_bytes", [32_768, 100 * MB])
def test_a_batch_may_be_of_any_size_and_may_fail(max_bytes):
    dataset = CachedDataset(Numbers(range(3000)), max_bytes)
    with pytest.raises(ZeroDivisionError):
        dataset.__getitems__([1, 0])
    assert Child(dataset.__getitems__, range(1, 3000)).result() == [1 / n for n in range(1, 3000)]


def test_keys_need_not_be_integers():
    dataset = CachedDataset({"a": 1, ("b", 0): 2}, MB)
    assert (dataset["a"], dataset["b", 0], len(dataset.cache)) == (1, 2, 2)


def test_pillow_images_are_cached():
    images = pytest.importorskip("PIL.Image")
    file, pixels = io.BytesIO(), np.frombuffer(os.urandom(1800), "uint8").reshape(20, 30, 3)
    images.fromarray(pixels).save(file, "JPEG")
    dataset = CachedDataset([images.open(file), images.fromarray(pixels).convert("P")], MB)
    made, cached = list(dataset), list(dataset)
    assert (made == cached, made[0] is cached[0], dataset.stats()["hits"]) == (True, False, 2)


def test_bad_input_is_refused():
    class Collating(list):
        def __getitems__(self, indices):
            return {"x": indices}

    for call, message in [
        (lambda: CachedDataset(iter([1]), MB), "__getitem__ and __len__"),
        (lambda: CachedDataset([1], MB, transform=[abs]), "transform must be"),
        (lambda: CachedDataset([1], MB, version=1.5), "version"),
        (lambda: CachedDataset([1, threading.Lock()], MB)[1], "key 1: .* cannot be pickled"),
        (lambda: CachedDataset(Collating([1]), MB).__getitems__([0]), "must return a list"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            call()
