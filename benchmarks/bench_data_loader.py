"""How much faster is shmres.torch.DataLoader than torch's, given the very same arguments?

Two persistent workers, shuffled. The trainer touches every page of every batch.
"""

import itertools
import random
import statistics
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
from harness import Comparison, Suite, isolated, main, rate, with_tuned_malloc

IMAGE, CLIP, SMALL = (3, 224, 224), (16, 3, 224, 224), (3, 32, 32)


class Rows:
    """Views of `distinct` stored samples, each with a label."""

    def __init__(self, shape, length, distinct, as_tensors=True, fresh=False):
        import torch

        rows = np.ones((distinct, *shape), "float32")
        self.rows, self.length = list(torch.from_numpy(rows) if as_tensors else rows), length
        self.fresh = fresh

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        row = self.rows[index % len(self.rows)]
        return row + 1 if self.fresh else row, index


def through_default_collate(samples):
    from torch.utils.data import default_collate

    images, labels = default_collate(samples)
    return {"image": images, "label": labels}


def tokens():
    lengths = np.random.default_rng(0).integers(16, 128, 32 * 512)
    import torch

    return [torch.arange(length) for length in lengths]


def padded(samples):
    from torch.nn.utils.rnn import pad_sequence

    return pad_sequence(samples, batch_first=True)


def records():
    return [{f"field {key}": float(n + key) for key in range(40)} for n in range(64 * 32)]


def touch(batch):
    if isinstance(batch, list | dict):
        for part in batch.values() if isinstance(batch, dict) else batch:
            touch(part)
    elif batch.nbytes > 4096:
        batch.numpy().reshape(-1)[:: 4096 // batch.itemsize].sum()


def loader_of(dataset, batch_size, library, **options):
    import torch.utils.data

    import shmres.torch

    options = {"num_workers": 2, "persistent_workers": True} | options
    if options["num_workers"]:
        options["multiprocessing_context"] = "fork"
    make = (shmres.torch if library == "shmres" else torch.utils.data).DataLoader
    return make(dataset, batch_size, shuffle=True, **options)


def throughput(make_dataset, batch_size, options, library):
    """Samples a second over whole epochs, with what it costs to start each."""
    dataset = make_dataset()
    loader = loader_of(dataset, batch_size, library, **options)

    def epoch():
        for batch in loader:
            touch(batch)
        return len(dataset)

    return rate(epoch)


def row(work, make_dataset, batch_size, options):
    measure = partial(throughput, make_dataset, batch_size, options)
    # Both get the allocator's best settings, since it is the dataset that calls it.
    ours, theirs = (partial(with_tuned_malloc, measure, library=one) for one in ("shmres", "torch"))
    return Comparison(work, ours, {"torch's DataLoader": [theirs]})


def share_with_limits(make_dataset, batch_size, options):
    """Of the rate without them. Epochs alternate, since the machine drifts by more than that."""

    def seconds(loader):
        start = time.perf_counter()
        for batch in loader:
            touch(batch)
        return time.perf_counter() - start

    limits = {"max_skipped": 100, "sample_timeout": None if "num_workers" in options else 30}
    make, shares = partial(loader_of, make_dataset(), batch_size, "shmres", **options), []
    for turn in range(6):  # New pairs, since two loaders that are alike may differ for good.
        if turn % 2:
            plain, limited = make(), make(**limits)
        else:
            limited, plain = make(**limits), make()
        seconds(plain), seconds(limited)
        end = time.perf_counter() + 1.5
        while time.perf_counter() < end:
            before, first, second, after = map(seconds, (plain, limited, limited, plain))
            shares.append((before + after) / (first + second))
    return statistics.median(shares)


def shares_with_limits():
    shares = (partial(share_with_limits, *work) for work in WORKS.values())
    return ", ".join(f"{isolated(partial(with_tuned_malloc, share)):.2f}" for share in shares)


def long_shuffle():
    import resource

    import shmres

    loader = shmres.Loader(range(100_000_000), 256, num_workers=0, shuffle=True, seed=1)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    next(iter(loader))
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return f"{time.perf_counter() - start:.1f} s and {grown * 1024 / 1e6:.0f} MB"


class Noisy:
    """It moves each of the three global generators, so a state holds 24 of the workers'."""

    def __len__(self):
        return 10_000_000

    def __getitems__(self, indices):
        import torch

        return [random.random() + np.random.random() + torch.rand(()).item()]


def late_states():
    figures = []
    for order, options in [("in torch's order", {}), ("with seed=", {"seed": 1})]:
        loader, seconds = loader_of(Noisy(), 1000, "shmres", num_workers=8, **options), []
        for _ in itertools.islice(loader, 9000, None):
            start = time.perf_counter()
            loader.state_dict()
            seconds.append(time.perf_counter() - start)
        figures.append(f"{statistics.median(seconds) * 1e3:.2f} ms {order}")
    return ", and ".join(figures)


def megabytes_in_use():
    """By the whole machine, since no process's own figures count a file that nobody maps."""
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return (int(fields["AnonPages:"]) + int(fields["Shmem:"])) * 1024 / 1e6


def peak_and_idle_memory(library):
    import torch.utils.data

    import shmres.torch

    def watch():
        while not is_over.wait(0.002):
            readings.append(megabytes_in_use())

    sizes = np.random.default_rng(0).integers(4, 51, 60)
    make = (shmres.torch if library == "shmres" else torch.utils.data).DataLoader
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = make(Rows((1_000_000,), 50, 1), batch_sampler=list(map(range, sizes)), **options)
    readings, is_over = [megabytes_in_use()], threading.Event()
    batches = iter(loader)
    threading.Thread(target=watch).start()
    for batch in batches:
        touch(batch)
        time.sleep(0.15)  # so that both loaders are as far ahead as they may be
    del batch
    is_over.set()
    time.sleep(2)
    return max(readings) - readings[0], megabytes_in_use() - readings[0]


def varying_batches():
    libraries = "shmres", "torch"
    runs = [[isolated(partial(peak_and_idle_memory, one)) for one in libraries] for _ in range(3)]
    (peak, idle), (their_peak, their_idle) = np.median(runs, axis=0)
    return (
        f"{peak:.0f} MB at its peak, {peak / their_peak:.2f} times torch's, and {idle:.0f} MB when "
        f"idle, where torch has {their_idle:.0f} MB"
    )


images = partial(Rows, IMAGE, 32 * 64, 512)
WORKS = {
    "float32 3x224x224, batches of 64": (images, 64, {}),
    "3x224x224, each a new tensor": (partial(images, fresh=True), 64, {}),
    "3x224x224, through a collate_fn": (images, 64, {"collate_fn": through_default_collate}),
    "3x224x224, new workers every 32 batches": (images, 64, {"persistent_workers": False}),
    "float32 16x3x224x224 arrays, 8": (partial(Rows, CLIP, 16 * 8, 32, False), 8, {}),
    "float32 3x32x32, 256": (partial(Rows, SMALL, 50_000, 50_000), 256, {}),
    "Token lists through pad_sequence, 32": (tokens, 32, {"collate_fn": padded}),
    "Dicts of 40 floats, 64": (records, 64, {}),
    "No workers, float32 3x32x32, 32": (
        partial(Rows, SMALL, 10_000, 10_000),
        32,
        {"num_workers": 0, "persistent_workers": False},
    ),
}
SUITE = Suite(
    "data_loader",
    [row(name, *work) for name, work in WORKS.items()],
    ["torch"],
    {
        "Each row's share of its rate with `sample_timeout` and `max_skipped`": shares_with_limits,
        "The first batch of 100 M shuffled samples": long_shuffle,
        "`state_dict()` with 8 workers, in the last tenth of 10 M samples": late_states,
        "Memory with batches of 16 to 200 MB": varying_batches,
    },
)

if __name__ == "__main__":
    main(SUITE)
