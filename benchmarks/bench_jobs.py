"""How does the DataLoader do on the jobs that people have? Nothing is tuned by hand."""

import contextlib
import functools
import mmap
import multiprocessing
import os
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from bench_data_loader import megabytes_in_use
from harness import Comparison, Suite, children, isolated, main, rate, with_tuned_malloc
from PIL import Image

PHOTOS, BATCH, ROWS = 1024, 32, 100_000


def loader_class(library):
    import torch.utils.data

    import shmres.torch

    multiprocessing.set_start_method("fork", force=True)  # The harness's would be inherited.
    return (shmres.torch if library == "shmres" else torch.utils.data).DataLoader


def epochs(make_batches, length, seconds=1.0):
    def epoch():
        for _ in make_batches():
            pass
        return length

    return rate(epoch, seconds, warm_up=0.01)


def tensors(shape, length, batch_size, is_subset, library):
    import torch

    dataset = torch.utils.data.TensorDataset(torch.rand(length, *shape), torch.arange(length))
    if is_subset:
        dataset, _ = torch.utils.data.random_split(dataset, [0.9, 0.1])
    loader = loader_class(library)(dataset, batch_size, shuffle=True)
    return epochs(lambda: loader, len(dataset))


class Table:
    def __init__(self, count):
        self.rows = np.ones((count, 1000), "float32")

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return self.rows[index % len(self.rows)]


def fresh_workers(library, is_weighed=False, count=ROWS):
    """One epoch, with the start of its workers; or the memory that they add to the machine's."""
    options = {"num_workers": 4, "multiprocessing_context": "forkserver"}
    loader = loader_class(library)(table := Table(count), 256, shuffle=True, **options)
    before, started = megabytes_in_use(), time.perf_counter()
    for step, _ in enumerate(loader):
        if is_weighed and step == 300:
            return megabytes_in_use() - before
    return len(table) / (time.perf_counter() - started)


def copies_of_the_array():
    """The trainer's own, and what the workers add beyond those of a table with one row."""

    def copies(library):
        whole, bare = (isolated(partial(fresh_workers, library, True, n)) for n in (ROWS, 1))
        return 1 + (whole - bare) / (ROWS * 4000 / 1e6)

    return f"{copies('shmres'):.1f}, where torch has {copies('torch'):.1f}"


class Uneven:
    def __len__(self):
        return 4096

    def __getitem__(self, index):
        time.sleep(0.5 if index % 100 == 0 else 0.002)
        return index


def stragglers(library):
    import torch

    torch.manual_seed(0)
    loader = loader_class(library)(Uneven(), 16, shuffle=True, num_workers=8)
    started = time.perf_counter()
    return sum(map(len, loader)) / (time.perf_counter() - started)


@contextlib.contextmanager
def photos(count=PHOTOS):
    """Of 500x375, and about as large in bytes as ImageNet's."""
    chance = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(16):
            coarse = Image.fromarray(chance.integers(30, 225, (24, 32, 3), "uint8"))
            pixels = coarse.resize((500, 375)) + chance.integers(-25, 25, (375, 500, 3))
            first = Path(folder, f"{number}.jpg")
            Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(first, quality=90)
            for copy in range(1, count // 16):
                os.link(first, first.with_stem(f"{number}-{copy}"))
        yield folder


def decoded(path):
    with Image.open(path) as image:
        return image.convert("RGB")


def shrunk(path):
    return decoded(path).resize((341, 256))


class Photos:
    """What torchvision's ImageFolder does, with a crop, a flip, ToTensor and Normalize."""

    def __init__(self, folder, decode=decoded):
        import torch

        self.paths, self.decode = sorted(Path(folder).iterdir()), decode
        self.mean, self.deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        import torch

        image = self.decode(self.paths[index])
        side = 224 if image.height == 256 else random.randint(128, 375)
        left, top = (random.randint(0, whole - side) for whole in image.size)
        image = image.crop((left, top, left + side, top + side))
        image = image if side == 224 else image.resize((224, 224), Image.Resampling.BILINEAR)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div(255)
        return pixels.sub_(self.mean[:, None, None]).div_(self.deviation[:, None, None]), index


def jpegs(library, is_shrunk=False):
    import shmres

    with photos() as folder:
        decode = shrunk if is_shrunk else decoded
        if is_shrunk and library == "shmres":
            decode = shmres.Cache(1 << 30, evict=None).memoize(decode)
        dataset = Photos(folder, decode)
        loader = loader_class(library)(dataset, BATCH, shuffle=True, num_workers=2)
        return epochs(lambda: loader, len(dataset))


def one_long_epoch(library):
    with photos(8 * PHOTOS) as folder:
        loader = loader_class(library)(Photos(folder), BATCH, shuffle=True, num_workers=2)
        started = time.perf_counter()
        return sum(len(labels) for _, labels in loader) / (time.perf_counter() - started)


def samples_alone(seconds=2):
    """Two processes that make the samples and drop them."""
    import torch

    counts = np.frombuffer(mmap.mmap(-1, 128), "int64")

    def work(number):
        torch.set_num_threads(1)
        while True:
            dataset[counts[8 * number] % len(dataset)]
            counts[8 * number] += 1

    with photos() as folder:
        dataset = with_tuned_malloc(partial(Photos, folder))
        with children(work, 2):
            time.sleep(0.5)
            before, _ = counts.sum(), time.sleep(seconds)
            return (counts.sum() - before) / seconds


def with_spdl(threads):
    import torch
    from spdl.pipeline import PipelineBuilder

    def batches():
        stages = PipelineBuilder().add_source(torch.randperm(len(dataset)).tolist())
        stages = stages.pipe(dataset.__getitem__, concurrency=threads).aggregate(BATCH)
        stages = stages.pipe(torch.utils.data.default_collate).add_sink(4)
        pipeline = stages.build(num_threads=threads + 1)
        with pipeline.auto_stop():
            yield from pipeline

    torch.set_num_threads(1)
    with photos() as folder:
        dataset = Photos(folder)
        return epochs(batches, len(dataset))


def as_array(sample):
    import torch

    torch.set_num_threads(1)
    return sample[0].numpy(), sample[1]


def with_grain(processes):
    """Its stream is endless, so its workers start only once."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    with photos() as folder:
        source = grain.MapDataset.source(Photos(folder)).shuffle(0).repeat().map(as_array)
        stream = source.to_iter_dataset(grain.ReadOptions(0 if processes else 2, 64)).batch(BATCH)
        batches = iter(stream.mp_prefetch(grain.MultiprocessingOptions(processes, 2)))
        for _ in range(8):
            next(batches)
        return rate(lambda: len(next(batches)[1]), 2)


def row(work, measure, limit=None, **others):
    peers = {"torch's DataLoader": [functools.partial(measure, library="torch")]} | others
    return Comparison(work, partial(measure, library="shmres"), peers, limit)


SUITE = Suite(
    "jobs",
    [
        row(
            "JPEGs of 500x375, cropped and normalised",
            jpegs,
            samples_alone,
            SPDL=[partial(with_spdl, threads=count) for count in (2, 4)],
            Grain=[partial(with_grain, processes=count) for count in (0, 2)],
        ),
        row("The same in an epoch of 8,192", one_long_epoch, partial(samples_alone, 8)),
        row("Later epochs of JPEGs, with decoding memoized", partial(jpegs, is_shrunk=True)),
        row("One sample in 100 takes 0.5 s, 8 workers", stragglers),
        row("Four workers by forkserver, on a 400 MB array", fresh_workers),
        row("TensorDataset of 200,000 x 40, 1,024", partial(tensors, (40,), 200_000, 1024, False)),
        row("A Subset of that", partial(tensors, (40,), 200_000, 1024, True)),
        row("TensorDataset of 1x28x28, 128", partial(tensors, (1, 28, 28), 60_000, 128, False)),
    ],
    ["torch", "pillow", "spdl", "grain"],
    {"Copies of that array": copies_of_the_array},
)

if __name__ == "__main__":
    main(SUITE)
