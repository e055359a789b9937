"""How much faster is shmres.torch.DataLoader than torch's, given the very same arguments?

Two persistent workers, shuffled. The trainer touches every page of every batch.
"""

import time
from functools import partial

import numpy as np
from harness import Comparison, Suite, main, rate, with_tuned_malloc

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


def row(work, make_dataset, batch_size, **options):
    measure = partial(throughput, make_dataset, batch_size, options)
    # Both get the allocator's best settings, since it is the dataset that calls it.
    ours, theirs = (partial(with_tuned_malloc, measure, library=one) for one in ("shmres", "torch"))
    return Comparison(work, ours, {"torch's DataLoader": [theirs]})


def long_shuffle():
    import resource

    import shmres

    loader = shmres.Loader(range(100_000_000), 256, num_workers=0, shuffle=True, seed=1)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    next(iter(loader))
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return f"{time.perf_counter() - start:.1f} s and {grown * 1024 / 1e6:.0f} MB"


images = partial(Rows, IMAGE, 32 * 64, 512)
SUITE = Suite(
    "data_loader",
    [
        row("float32 3x224x224, batches of 64", images, 64),
        row("3x224x224, each a new tensor", partial(images, fresh=True), 64),
        row("3x224x224, through a collate_fn", images, 64, collate_fn=through_default_collate),
        row("3x224x224, new workers every 32 batches", images, 64, persistent_workers=False),
        row("float32 16x3x224x224 arrays, 8", partial(Rows, CLIP, 16 * 8, 32, False), 8),
        row("float32 3x32x32, 256", partial(Rows, SMALL, 50_000, 50_000), 256),
        row("Token lists through pad_sequence, 32", tokens, 32, collate_fn=padded),
        row("Dicts of 40 floats, 64", records, 64),
        row(
            "No workers, float32 3x32x32, 32",
            partial(Rows, SMALL, 10_000, 10_000),
            32,
            num_workers=0,
            persistent_workers=False,
        ),
    ],
    ["torch"],
    {"The first batch of 100 M shuffled samples": long_shuffle},
)

if __name__ == "__main__":
    main(SUITE)
