"""How fast are shuffled batches of 256 from five files of 10,000 records of 3,073 bytes?"""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from harness import Comparison, Suite, main, rate, with_tuned_malloc

import shmres

FILES, RECORDS, RECORD, BATCH, POOL = 5, 10_000, 3073, 256, 10_000


def with_files(function, files=FILES):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.bin") for number in range(files)]
        contents = os.urandom(RECORDS * RECORD)
        for path in paths:
            path.write_bytes(contents)
        os.sync()  # or writing them back would compete
        return function(paths)


def throughput(contender, files=FILES, **settings):
    """Over whole epochs, with what it costs to start each."""

    def measure(paths):
        loader = contender(paths, **settings)
        return rate(lambda: sum(len(labels) for _, labels in loader), seconds=1.5)

    return with_files(measure, files)


def split(rows):
    return rows[:, 1:], rows[:, 0]


class SplitByTheTrainer:
    """Batches of whole records, each split into two views as it arrives."""

    def __init__(self, paths, loader, **settings):
        self.loader = loader(paths, **settings)

    def __iter__(self):
        return map(split, self.loader)


class Samples:
    """One sample for each call, after `work` seconds of CPU time."""

    def __init__(self, paths, work=0.0):
        self.files = [np.asarray(np.memmap(path, mode="c")).reshape(-1, RECORD) for path in paths]
        self.work = work

    def __len__(self):
        return 8 * BATCH if self.work else len(self.files) * RECORDS

    def __getitem__(self, index):
        if self.work:
            end = time.thread_time() + self.work
            while time.thread_time() < end:
                pass
        row = self.files[index // RECORDS][index % RECORDS]
        return row[1:], int(row[0])


class WholeRecords(Samples):
    def __getitem__(self, index):
        return self.files[index // RECORDS][index % RECORDS]


class Gathered(Samples):
    """One batch for each call, which is the quickest way to use a memmap."""

    def empty(self, count):
        return np.empty((count, RECORD), np.uint8)

    def __getitem__(self, indices):
        files, rows = np.divmod(np.sort(indices), RECORDS)
        batch = self.empty(len(rows))
        out, bounds = np.asarray(batch), files.searchsorted(range(FILES + 1))
        for file, start, end in zip(self.files, bounds, bounds[1:], strict=False):
            file.take(rows[start:end], axis=0, out=out[start:end], mode="clip")
        return batch

    def __iter__(self):
        order = np.random.permutation(len(self))
        return (self[order[start : start + BATCH]] for start in range(0, len(self), BATCH))


class GatheredInSharedMemory(Gathered):
    """Where torch's own collation stacks a batch, so that sending it takes no other copy."""

    def empty(self, count):
        import torch

        storage = torch.UntypedStorage._new_shared(count * RECORD)
        return torch.empty(0, dtype=torch.uint8).set_(storage).view(count, RECORD)


def shmres_reader(paths, pool=POOL, **options):
    from shmres.torch import DataLoader

    return DataLoader(
        shmres.FixedLengthRecordReader(paths, RECORD),
        BATCH,
        shuffle=True,
        shuffle_buffer=pool,
        num_workers=2,
        persistent_workers=True,
        multiprocessing_context="fork",
        **options,
    )


def split_by_the_workers(paths, pool=POOL):
    return shmres_reader(paths, pool, records_transform=lambda records: split(records.values))


def per_sample(paths, library, work=0.0, dataset=Samples, **options):
    import torch.utils.data

    import shmres.torch

    make = (shmres.torch if library == "shmres" else torch.utils.data).DataLoader
    options |= {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    return make(dataset(paths, work), BATCH, shuffle=True, **options)


def torch_gathered(paths, prefetch_factor, through_a_pipe):
    from torch.utils import data

    dataset = (Gathered if through_a_pipe else GatheredInSharedMemory)(paths)
    return data.DataLoader(
        dataset,
        batch_size=None,
        sampler=data.BatchSampler(data.RandomSampler(dataset), BATCH, False),
        collate_fn=lambda batch: batch,
        num_workers=2,
        persistent_workers=True,
        prefetch_factor=prefetch_factor,
        multiprocessing_context="fork",
    )


def tensorflow(paths):
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    import tensorflow as tf

    records = tf.data.FixedLengthRecordDataset(list(map(str, paths)), RECORD, buffer_size=1 << 20)
    batches = records.shuffle(POOL).batch(BATCH)
    return batches.map(lambda rows: split(tf.io.decode_raw(rows, tf.uint8))).prefetch(4)


def memory_over_epochs(paths):
    def megabytes(pids):
        rollups = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
        return sum(int(text.partition("Pss:")[2].split()[0]) for text in rollups) / 1024

    figures = []
    for name, loader in [
        ("reader", shmres_reader(paths, prefetch_factor=8)),
        ("pool", split_by_the_workers(paths)),
        ("dataset", per_sample(paths, "shmres")),
    ]:
        sizes = []
        for _ in range(100):
            for _batch in loader:
                pass
            sizes.append(megabytes([os.getpid(), *loader.stats()["worker_pids"]]))
        figures.append(f"{name} {sizes[9]:.0f} MB after 10 epochs, {sizes[-1]:.0f} MB after 100")
        loader.close()
    return "; ".join(figures)


def peer(contender, **settings):
    return partial(with_tuned_malloc, partial(throughput, contender), **settings)


def torch_per_sample(**settings):
    return [peer(per_sample, library="torch", prefetch_factor=n, **settings) for n in (2, 8)]


def whole(loader, **settings):
    return partial(SplitByTheTrainer, loader=loader, **settings)


def from_a_reader(work, contender):
    """The peers send whole records too, which saves torch a second block of shared memory."""
    by_the_record = whole(per_sample, library="torch", dataset=WholeRecords)
    return Comparison(
        work,
        partial(throughput, contender),
        {
            "DataLoader, a sample per call": [
                peer(by_the_record, prefetch_factor=n) for n in (2, 8)
            ],
            "DataLoader, a batch per call": [
                peer(whole(torch_gathered), prefetch_factor=n, through_a_pipe=pipe)
                for n in (2, 8)
                for pipe in (False, True)
            ],
            "tf.data": [peer(tensorflow)],
            "one process gathering from memmaps": [peer(whole(Gathered))],
        },
        tenfold=partial(throughput, contender, files=10 * FILES, pool=10 * POOL),
    )


SUITE = Suite(
    "loader",
    [
        from_a_reader(
            "Loader, reader source, no transform", whole(shmres_reader, prefetch_factor=8)
        ),
        from_a_reader("Loader, reader source, pool of 10,000", split_by_the_workers),
        Comparison(
            "Loader, map-style dataset",
            partial(throughput, per_sample, library="shmres"),
            {"DataLoader": torch_per_sample()},
            tenfold=partial(throughput, per_sample, files=10 * FILES, library="shmres"),
        ),
        Comparison(
            "Loader, 1 ms of CPU per sample",
            partial(throughput, per_sample, library="shmres", work=0.001),
            {"DataLoader": [peer(per_sample, library="torch", work=0.001)]},
        ),
    ],
    ["torch", "tensorflow-cpu"],
    {"Memory of the trainer and its workers": partial(with_files, memory_over_epochs)},
)

if __name__ == "__main__":
    main(SUITE)
