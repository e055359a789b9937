"""Accelerate, with torch's loader under `install()` and with ours through `prepare`."""

import copy
import functools
import io
import itertools
import sys
import warnings
from unittest import mock

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import IterableDatasetShard, prepare_data_loader
from parts import (
    FOLDER,
    LOADERS,
    RANK,
    RANKS,
    SIZE,
    Samples,
    Stream,
    datasets_stream,
    heals_unchanged,
    layer,
    losing_a_worker,
    loss_of,
    numbers,
    of_all_ranks,
    records,
    run_checks,
    same,
    sample,
    weights,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.utils import data

from shmres.errors import InvalidArgumentError
from shmres.torch import DataLoader

SETTINGS = [
    {},
    {"split_batches": True},
    {"even_batches": False},
    {"split_batches": True, "even_batches": False},
    {"use_seedable_sampler": True},
    {"dispatch_batches": True},
    {"dispatch_batches": True, "split_batches": True},
    {"dispatch_batches": False},
]
ARGUMENTS = [
    lambda: {"dataset": Samples(), "batch_size": 4, "shuffle": True},
    lambda: {"dataset": Samples(), "batch_size": 4, "drop_last": True},
    lambda: {"dataset": Samples(), "batch_sampler": data.BatchSampler(range(SIZE), 6, False)},
    lambda: {"dataset": Stream(size=SIZE), "batch_size": 4},
]


def accelerator(**settings):
    config = DataLoaderConfiguration(**settings)
    return Accelerator(cpu=True, dataloader_config=config, gradient_accumulation_steps=3)


def prepared(make, **settings):
    torch.manual_seed(RANK)
    return accelerator(**settings).prepare(make())


def train(make, **settings):
    ours, model = accelerator(**settings), layer()
    model, optimizer, loader = ours.prepare(model, torch.optim.SGD(model.parameters(), 0.1), make())
    seen = []
    for _ in range(2):
        for batch in loader:
            with ours.accumulate(model):
                ours.backward(loss_of(model, batch))
                optimizer.step()
                optimizer.zero_grad()
            seen.append((batch["number"].tolist(), ours.sync_gradients))
    return seen, weights(model)


def observed(loader, epochs=2):
    """All that a program can see of it."""
    return [
        (
            batch["number"].tolist(),
            loader.end_of_dataloader,
            loader.remainder,
            int(torch.randint(99, ())),
        )
        for _ in range(epochs)
        for batch in loader
    ]


def resumes(make, stops, **settings):
    """After each of those counts of batches in the second epoch, where -1 is all of them."""
    loader = prepared(make, **settings)
    list(loader)
    second, states = [], []
    for batch in loader:
        second += numbers([batch])
        states.append(loader.state_dict())
    ended, third = loader.state_dict(), numbers(loader)
    for stop in stops:
        again = prepared(make, **settings)
        again.load_state_dict(states[stop - (stop > 0)])
        rest = second[stop:] if stop > 0 else []
        same([numbers(again), numbers(again)], [rest, third], (settings, stop))
    again = prepared(make, **settings)
    again.load_state_dict(ended)
    same(numbers(again), third, settings)
    return second, third


def together(batches):
    return sorted(number for part in of_all_ranks(batches) for batch in part for number in batch)


def check_installed_loop_loses_a_worker():
    heals_unchanged(lambda: train(lambda: data.DataLoader(Samples(), 4, True, num_workers=2)))


def check_installed_datasets_stream_loses_a_worker_however_it_is_wrapped():
    def program(stream, **settings):
        return lambda: train(lambda: data.DataLoader(stream, 4, num_workers=1), **settings)

    heals_unchanged(program(datasets_stream(2, is_shuffled=True)), ranks=[0])
    heals_unchanged(program(datasets_stream(2), dispatch_batches=False))
    whole = datasets_stream(1)
    wrapped = prepared(lambda: data.DataLoader(whole, 4), dispatch_batches=False).dataset
    same(isinstance(wrapped, IterableDatasetShard), RANKS > 1)
    heals_unchanged(program(whole, dispatch_batches=False))


def check_ours_gives_what_torchs_gives_under_every_setting():
    for settings, arguments in itertools.product(SETTINGS, ARGUMENTS):
        seen = []
        for cls in LOADERS:
            loader = prepared(functools.partial(cls, **arguments()), **settings)
            is_sized = not isinstance(loader.dataset, data.IterableDataset)
            seen.append((observed(loader), is_sized and len(loader)))
        assert isinstance(loader, DataLoader)
        same(*seen, (settings, arguments()))


def check_ours_accumulates_to_the_same_weights_and_heals():
    for dataset, ranks in [(Samples(), range(RANKS)), (datasets_stream(2), [0])]:
        theirs, ours = (
            functools.partial(cls, dataset, 4, num_workers=2, persistent_workers=True)
            for cls in LOADERS
        )
        with losing_a_worker(ranks):
            outcome = train(ours)
        same(outcome, train(theirs))


def check_batches_reach_the_device():
    for options, placed in itertools.product([{}, {"distributed": True}], [True, False]):
        ours = accelerator()
        ours.state.device, device = torch.device("meta"), ours.state.device
        try:
            loader = ours.prepare_data_loader(DataLoader(Samples(), 4, **options), placed)
        finally:
            ours.state.device = device
        same({batch["x"].is_meta for batch in loader}, {placed})


def check_metrics_count_each_sample_once():
    for options in [{}, {"distributed": True, "remainder": "repeat"}]:
        ours = accelerator()
        loader = ours.prepare(DataLoader(Samples(), 4, **options))
        gathered = torch.cat([ours.gather_for_metrics(batch["number"]) for batch in loader])
        same(sorted(gathered.tolist()), list(range(SIZE)), options)
        same(loader.total_batch_size, 4 * RANKS)


def check_options_survive():
    def ragged(sample):
        return {"number": sample["number"], "row": torch.ones(int(sample["number"]) % 3 + 1)}

    def make():
        options = {"transform": ragged, "pad_fields": ["row"], "deterministic": True}
        return DataLoader(Samples(24), 4, shuffle=True, num_workers=1, **options)

    loader = prepared(make, use_seedable_sampler=True)
    first, second = list(loader), list(loader)
    same(together(numbers(first)), list(range(24)))
    assert numbers(first) != numbers(second)
    assert all(torch.equal(one["row"].sum(1), one["number"] % 3 + 1.0) for one in first)
    same(loader.stats()["delivered"], 24 // RANKS)


def check_a_seed_sets_the_order():
    make = functools.partial(DataLoader, Samples(24), 4, shuffle=True, seed=7)
    alone, loader = make(), prepared(make, use_seedable_sampler=True)
    for epoch in (0, 5):
        alone.set_epoch(epoch)
        loader.set_epoch(epoch)
        same(numbers(loader), numbers(alone)[RANK::RANKS])


def check_what_is_this_ranks_own_is_not_split_again():
    def function(worker, workers):
        return map(sample, range(10))

    for source, options in [(Samples(10), {"distributed": False}), (function, {})]:
        seen = observed(prepared(functools.partial(DataLoader, source, 4, **options)), 1)
        same([one[:2] for one in seen], [([0, 1, 2, 3], 0), ([4, 5, 6, 7], 0), ([8, 9], 1)])
    make = functools.partial(DataLoader, Samples(), 4, shuffle=True, seed=1, distributed=True)
    same(numbers(prepared(make)), numbers(make()))
    same(len(prepared(make)), len(make()))


def check_resuming_a_dataset():
    def make(**options):
        generator = torch.Generator().manual_seed(1)
        return DataLoader(Samples(32), 4, shuffle=True, generator=generator, **options)

    for settings in SETTINGS:
        second, third = resumes(make, [1, 3, -1], **settings)
        assert second != third
    for options in [{"num_workers": 1}, {"seed": 3}, {"distributed": True}]:
        resumes(functools.partial(make, **options), [2, -1])


def check_resuming_a_stream():
    resumes(lambda: DataLoader(Stream(size=28), 4), [1, 2, -1])
    resumes(lambda: DataLoader(Stream(RANKS), 3, num_workers=2, distributed=False), [2])
    for shards, dispatch in [(2, True), (2, False), (1, False)]:
        make = functools.partial(DataLoader, datasets_stream(shards), 4, num_workers=1)
        resumes(make, [2], dispatch_batches=dispatch)


def check_resuming_a_reader_behind_a_pool():
    def make():
        options = {
            "shuffle_buffer": 16,
            "records_transform": lambda got: {"number": got.values[:, 0]},
        }
        return DataLoader(reader, 4, shuffle=True, num_workers=1, distributed=True, **options)

    reader = records()
    with prepared(make) as first, prepared(make) as second:
        batches = iter(first)
        seen = numbers(itertools.islice(batches, 2))
        second.load_state_dict(first.state_dict())
        same(together(seen + numbers(second)), list(range(48)))


def check_save_state_and_load_state():
    def start(dataset, options):
        torch.manual_seed(RANK)
        ours = accelerator(use_stateful_dataloader=True)
        return ours, ours.prepare(DataLoader(dataset(), 4, **options))

    for case in [
        (Samples, {"shuffle": True}),
        (Samples, {"shuffle": True, "distributed": False}),
        (Samples, {"shuffle": True, "distributed": True}),
        (Stream, {}),
        (lambda: Stream(RANKS), {"distributed": False}),
    ]:
        ours, loader = start(*case)
        batches = iter(loader)
        next(batches)
        written = io.BytesIO()
        torch.save(loader.state_dict(), written)
        assert len(set(of_all_ranks(written.getvalue()))) == 1, "they all write one file"
        ours.save_state(FOLDER / "state")
        ours.wait_for_everyone()
        rest = numbers(batches), numbers(loader)
        ours, loader = start(*case)
        ours.load_state(FOLDER / "state")
        same((numbers(loader), numbers(loader)), rest, case)
        ours.wait_for_everyone()


def check_a_resumed_run_ends_with_the_same_weights():
    def run(make, checkpoint=None):
        ours, model = accelerator(use_stateful_dataloader=True), layer()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model, optimizer, loader = ours.prepare(model, optimizer, make())
        if checkpoint:
            ours.load_state(checkpoint)
        for epoch in range(bool(checkpoint), 3):
            for step, batch in enumerate(loader):
                ours.backward(loss_of(model, batch))
                optimizer.step()
                optimizer.zero_grad()
                if (epoch, step, checkpoint) == (1, 1, None):
                    ours.save_state(FOLDER / "run")
                    ours.wait_for_everyone()
        return weights(model)

    for workers in (0, 2):
        for source in (lambda: (Samples(), 2, True), lambda: (Stream(), 2)):
            make = functools.partial(lambda s, w: DataLoader(*s(), num_workers=w), source, workers)
            same(run(make), run(make, FOLDER / "run"), (source(), workers))


def check_skipping_first_batches():
    for settings, arguments in itertools.product(SETTINGS, ARGUMENTS):
        seen = []
        for cls in LOADERS:
            loader = prepared(functools.partial(cls, **arguments()), **settings)
            list(loader)
            seen.append(observed(accelerator().skip_first_batches(loader, 2), 1) + observed(loader))
        same(*seen, (settings, arguments()))
    for options in [{"seed": 1}, {"distributed": True}]:
        loader = prepared(functools.partial(DataLoader, Samples(), 4, shuffle=True, **options))
        rest = accelerator().skip_first_batches(loader, 2)
        rest.set_epoch(3)
        rest = numbers(rest)
        loader.set_epoch(3)
        same(rest, numbers(loader)[2:], options)


def check_ranks_that_are_parallel_in_tensors_or_context_get_the_same_batches():
    for name, twins in [("tp", RANKS), ("cp", RANKS), ("dp_shard", 1)] * (RANKS > 1):
        torch.manual_seed(RANK)
        mesh = init_device_mesh("cpu", (RANKS,), mesh_dim_names=(name,))
        with mock.patch.object(Accelerator, "torch_device_mesh", mesh):
            theirs = accelerator().prepare(data.DataLoader(Samples(), 4))
            loader = DataLoader(Samples(), 4, True, num_workers=1, distributed=True)
            loader = accelerator().prepare(loader)
        seen = of_all_ranks([batch["x"].tolist() for batch in loader])
        same((seen[0] == seen[1], len(loader)), (twins > 1, len(theirs)), name)


def check_deepspeeds_auto_batch_size_is_the_one_that_was_given():
    """Accelerate's own code runs as far as the size, with no DeepSpeed behind it."""
    plugin = mock.Mock(deepspeed_config={}, **{"fill_match.side_effect": InterruptedError})
    with (
        mock.patch.dict(sys.modules, deepspeed=mock.Mock()),
        mock.patch.object(Accelerator, "deepspeed_plugin", plugin),
        pytest.raises(InterruptedError) as raised,
    ):
        accelerator()._prepare_deepspeed(DataLoader(Samples(), 4))
    (call,) = [entry for entry in raised.traceback if entry.name == "_prepare_deepspeed"]
    same(call.locals["batch_size_per_device"], 4)


def check_preparing_twice_and_copying_change_nothing():
    loader = prepared(lambda: DataLoader(Samples(), 4))
    expected = numbers(loader)
    same(numbers(accelerator().prepare(loader)), expected)
    same(numbers(copy.deepcopy(loader)), expected)


def check_what_cannot_be_honoured_is_refused():
    loader = DataLoader(Samples(), 4, transform=dict)
    with pytest.raises(InvalidArgumentError, match=r"use accelerator\.prepare"):
        prepare_data_loader(loader)
    for _ in range(2):
        with pytest.raises(InvalidArgumentError, match="would ignore transform="):
            accelerator().skip_first_batches(loader, 1)
        loader = accelerator().prepare(loader)
    loader = DataLoader(Samples(), 4)
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(InvalidArgumentError, match="load it afterwards"):
        accelerator().prepare(loader)
    if RANKS > 1:
        with pytest.raises(InvalidArgumentError, match="split_batches=True cannot be honoured"):
            prepared(lambda: DataLoader(Samples(), 4, distributed=True), split_batches=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    run_checks(globals())
