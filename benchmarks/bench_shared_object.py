"""How many copies do four programs hold of a model or a DataFrame, and what does get() cost?

Rates are loads a second. The model is distilbert/distilgpt2, which transformers downloads.
"""

import copy
import ctypes
import gc
import hashlib
import multiprocessing
import statistics
import tempfile
import time
import uuid
from functools import partial
from pathlib import Path

import numpy as np
from harness import Comparison, Suite, main, rate

import shmres

PROGRAMS, ROWS = 4, 5_000_000


def model(**changes):
    """With `changes`, one of other sizes and random weights."""
    from transformers import AutoConfig, AutoModelForCausalLM, logging

    logging.set_verbosity_error(), logging.disable_progress_bar()
    if not changes:
        return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    config = AutoConfig.from_pretrained("distilbert/distilgpt2", **changes)
    return AutoModelForCausalLM.from_config(config).eval()


def read_weights(network):
    return tuple(parameter.detach().max().item() for parameter in network.parameters())


def run_model(network):
    import torch

    with torch.no_grad():
        return hashlib.sha256(network(torch.arange(32)[None]).logits.numpy()).hexdigest()


def frame(rows=ROWS):
    import pandas as pd

    numbers = np.arange(rows)
    paths = "train/" + pd.Series(numbers).astype("string[pyarrow]") + ".jpg"
    return pd.DataFrame({"path": paths.mask(numbers % 9 == 0), "id": numbers, "x": numbers / 7})


def scan(table):
    """In pieces, so that it reads every byte and keeps none."""
    pieces = (table[start : start + 10_000] for start in range(0, len(table), 10_000))
    return tuple((one["path"].max(), one["id"].sum(), one["x"].sum()) for one in pieces)


def private_model():
    return copy.deepcopy(model())  # Otherwise it may be a mapping of its file.


# How to build it, how to build a tiny one, and the steps of its use.
WORKS = {
    "model": (
        private_model,
        partial(model, n_layer=1, n_embd=12, vocab_size=99),
        {"reading every weight": read_weights, "running it": run_model},
    ),
    "frame": (frame, partial(frame, 20_000), {"reading every row": scan}),
}


def held_bytes():
    """Its share of all memory but that of files on a disk, such as libraries."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    fields = dict(line.split()[:2] for line in lines)
    return 1024 * (int(fields["Pss_Anon:"]) + int(fields["Pss_Shmem:"]))


def program(work, name, barrier, results):
    build, build_tiny, steps = WORKS[work]
    for step in steps.values():  # What the libraries take for any value is not counted.
        step(build_tiny())
    give_back_free_memory()
    before, held, outputs = held_bytes(), [], []
    value = shmres.SharedObject(build=build, shared_name=name).get() if name else build()
    if not name:
        give_back_free_memory()
    for step in steps.values():
        outputs.append(step(value))
        barrier.wait()
        held.append(held_bytes() - before)
        barrier.wait()
    results.put((held, tuple(outputs)))


def give_back_free_memory():
    import pyarrow

    gc.collect(), pyarrow.default_memory_pool().release_unused(), ctypes.CDLL(None).malloc_trim(0)


def programs(work, name, count):
    """The bytes that they hold between them after each step, and their outputs."""
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(count, timeout=300), context.Queue()
    arguments = (work, name, barrier, results)
    processes = [context.Process(target=program, args=arguments) for _ in range(count)]
    for process in processes:
        process.start()
    sizes, outputs = zip(*[results.get(timeout=300) for _ in processes], strict=True)
    for process in processes:
        process.join()
    return np.sum(sizes, axis=0), set(outputs)


def copies(work):
    with shmres.SharedObject(shared_name=uuid.uuid4().hex) as shared:
        held, outputs = programs(work, shared.shared_name, PROGRAMS)
        size = shared.stats()["shared_bytes"]
    alone, expected = programs(work, "", 1)
    assert outputs == expected
    return f"in copies of its {size / 1e6:.0f} MB, " + ", and ".join(
        f"{ours / size:.2f} after {step} (one program with a private copy: {own / size:.2f})"
        for step, ours, own in zip(WORKS[work][2], held, alone, strict=True)
    )


def loads(load):
    """Each value is dropped before the next, and that is timed too."""
    return rate(lambda: (load(), 1)[1])


def get():
    return loads(shmres.SharedObject(build=model).get)


def torch_load(mmap):
    import torch

    with tempfile.NamedTemporaryFile() as file:
        torch.save(model(), file.name)
        return loads(partial(torch.load, file.name, mmap=mmap, weights_only=False))


def time_by_size():
    sizes, times = (1, 100, 1000), {}
    objects = {size: shmres.SharedObject(np.ones((size, 10**6), "u1")) for size in sizes}
    for size in sizes * 200:
        start = time.perf_counter()
        value = objects[size].get()
        got = time.perf_counter()
        del value
        times.setdefault(size, []).append((got - start, time.perf_counter() - got))
    medians = {size: map(statistics.median, zip(*times[size], strict=True)) for size in sizes}
    return "; ".join(
        f"{size:,} MB, {getting * 1e6:.0f} µs and {dropping * 1e6:.0f} µs"
        for size, (getting, dropping) in medians.items()
    )


SUITE = Suite(
    "shared_object",
    [
        Comparison(
            "Loading distilgpt2",
            get,
            {
                "torch.load": [partial(torch_load, False)],
                "torch.load(mmap=True)": [partial(torch_load, True)],
            },
        )
    ],
    ["torch", "transformers", "pandas", "pyarrow"],
    {
        f"Memory of {PROGRAMS} programs that run distilgpt2": partial(copies, "model"),
        f"Memory of {PROGRAMS} programs that read {ROWS:,} rows": partial(copies, "frame"),
        "Time to get an array, and to drop it": time_by_size,
    },
)

if __name__ == "__main__":
    main(SUITE)
