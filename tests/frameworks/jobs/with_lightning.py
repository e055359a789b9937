"""Lightning's Trainer and Fabric."""

import functools
import itertools
import logging
import os
import pickle
import signal
import time
import warnings
from unittest import mock

import lightning
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from parts import (
    FOLDER,
    LOADERS,
    RANK,
    RANKS,
    SIZE,
    PlainSamples,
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
from torch.utils import data

from shmres.torch import DataLoader

EPOCHS = 3
HARDWARE = {"accelerator": "cpu", "devices": RANKS, "strategy": "ddp" if RANKS > 1 else "auto"}
BUILT_BEFORE_THE_GROUP = [
    DataLoader(Samples(), 4, shuffle=True, seed=1, distributed=True, num_workers=1)
    for _ in range(5)
]
_folders = (FOLDER / f"checkpoints-{number}" for number in itertools.count())


class Model(lightning.LightningModule):
    def __init__(self, make):
        super().__init__()
        self.layer, self.make, self.seen = layer(), make, []

    def train_dataloader(self):
        return self.make()

    def training_step(self, batch, _):
        self.seen.append((self.current_epoch, batch["number"].tolist()))
        return loss_of(self.layer, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)


class Validated(Model):
    def val_dataloader(self):
        return DataLoader(PlainSamples(4), 2, generator=torch.Generator())

    def validation_step(self, batch, _):
        pass

    def predict_step(self, batch, _):
        return batch


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = {"enable_checkpointing": "callbacks" in options}
    return lightning.Trainer(**HARDWARE, **quiet, **saves, **{"max_epochs": EPOCHS} | options)


def fit(make, checkpoint=None, is_inside=True, cls=Model, **options):
    """Gives the batches that it trained on, and the weights."""
    model = cls(make)
    trainer(**options).fit(model, None if is_inside else make(), ckpt_path=checkpoint)
    return model.seen, weights(model)


def resumes(make, **options):
    """From a step within an epoch, from an epoch's last step, and from its end."""
    folder = next(_folders)
    every = functools.partial(ModelCheckpoint, folder, save_top_k=-1)
    savers = [every("{step}", every_n_train_steps=1), every("{epoch}")]
    seen, final = fit(make, callbacks=savers, **options)
    steps = len(seen) // EPOCHS
    assert [epoch for epoch, _ in seen] == sorted([*range(EPOCHS)] * steps)
    places = {f"step={2 * steps}": 2 * steps, "epoch=0": steps, f"step={steps + 2}": steps + 2}
    for name, done in places.items():
        same(fit(make, folder / f"{name}.ckpt", **options), (seen[done:], final), name)
    return seen


def covers_every_sample(seen, size=SIZE):
    orders = []
    for epoch in range(EPOCHS):
        own = [number for at, batch in seen if at == epoch for number in batch]
        orders.append([number for part in of_all_ranks(own) for number in part])
        same(set(orders[-1]), set(range(size)))
        assert len(orders[-1]) < size + RANKS
    return orders


def is_reshuffled(seen):
    assert len(set(map(tuple, covers_every_sample(seen)))) == EPOCHS


def check_installed_fit_loses_a_worker():
    heals_unchanged(lambda: fit(lambda: data.DataLoader(Samples(), 4, shuffle=True, num_workers=2)))


def check_installed_fit_loses_a_worker_of_a_datasets_stream():
    stream = datasets_stream(4, is_shuffled=True)
    heals_unchanged(lambda: fit(lambda: data.DataLoader(stream, 4, num_workers=2), max_epochs=1))


def check_ours_trains_as_torchs_and_heals():
    for is_inside in (True, False):
        theirs, ours = (
            functools.partial(cls, Samples(), 4, shuffle=True, num_workers=1) for cls in LOADERS
        )
        with losing_a_worker():
            outcome = fit(ours, is_inside=is_inside, cls=Validated)
        same(outcome, fit(theirs, is_inside=is_inside, cls=Validated))


def check_options_survive_rebuilding():
    def doubled(sample):
        return sample | {"number": sample["number"] * 2}

    make = functools.partial(DataLoader, Samples(), 4, transform=doubled)
    for is_inside in (True, False):
        seen, _ = fit(make, is_inside=is_inside)
        assert all(number % 2 == 0 for _, batch in seen for number in batch)
    predicted = numbers(trainer().predict(Validated(make), make()))
    same([number for batch in predicted for number in batch], [*range(0, 2 * SIZE, 2)][RANK::RANKS])


def check_resuming_a_shuffle():
    is_reshuffled(resumes(lambda: DataLoader(Samples(), 4, shuffle=True, num_workers=0)))


def check_resuming_with_workers_and_validation():
    def make():
        return DataLoader(Samples(), 4, shuffle=True, num_workers=1, persistent_workers=True)

    is_reshuffled(resumes(make, cls=Validated, is_inside=False))


def check_resuming_a_sampler_with_each_ranks_own_generator():
    def make():
        generator = torch.Generator().manual_seed(RANK)
        return DataLoader(Samples(), 3, sampler=data.RandomSampler(Samples(), generator=generator))

    resumes(make, use_distributed_sampler=False)


def check_resuming_after_the_steps_were_estimated_for_a_schedule():
    class OneCycle(Model):
        def configure_optimizers(self):
            optimizer, steps = (
                super().configure_optimizers(),
                self.trainer.estimated_stepping_batches,
            )
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    make = functools.partial(DataLoader, Samples(), 4, shuffle=True, num_workers=2)
    is_reshuffled(resumes(make, cls=OneCycle))


def check_resuming_a_seeded_order():
    is_reshuffled(resumes(lambda: DataLoader(Samples(), 4, shuffle=True, seed=5)))


def check_ranks_that_are_seeded_apart_still_split_one_order():
    def make():
        torch.manual_seed(RANK)
        return DataLoader(Samples(), 4, shuffle=True, deterministic=True)

    is_reshuffled(fit(make)[0])


def check_resuming_a_distributed_loader_built_before_the_group():
    is_reshuffled(resumes(BUILT_BEFORE_THE_GROUP.pop, is_inside=False))


def check_resuming_a_stream():
    covers_every_sample(resumes(lambda: DataLoader(Stream(RANKS), 2, num_workers=2)), 24)


def check_resuming_a_stream_without_workers():
    resumes(lambda: DataLoader(Stream(RANKS), 3), cls=Validated)


def check_resuming_a_datasets_stream():
    for is_shuffled in (False, True):
        stream = split_dataset_by_node(datasets_stream(2, is_shuffled), RANK, RANKS)
        covers_every_sample(resumes(functools.partial(DataLoader, stream, 4, num_workers=1)), 32)


def check_resuming_from_the_end_of_a_validation():
    for make in (
        lambda: DataLoader(Samples(24), 3, shuffle=True),
        lambda: DataLoader(Samples(24), 3, shuffle=True, seed=1, distributed=True),
        lambda: DataLoader(Stream(RANKS), 3),
    ):
        folder, options = next(_folders), {"cls": Validated, "val_check_interval": 2}
        saver = ModelCheckpoint(folder, "{step}", save_top_k=-1)
        seen, final = fit(make, callbacks=[saver], **options)
        for done in (len(seen) // EPOCHS, len(seen) // EPOCHS + 2):
            same(fit(make, folder / f"step={done}.ckpt", **options), (seen[done:], final), done)


def check_a_run_stopped_by_max_steps_goes_on_with_its_epoch():
    for make in (lambda: DataLoader(Samples(), 2, shuffle=True), lambda: DataLoader(Stream(RANKS))):
        path, first = next(_folders) / "stopped.ckpt", trainer(max_steps=3)
        first.fit(Model(make))
        first.save_checkpoint(path)
        whole, rest = fit(make, max_steps=6), fit(make, path, max_steps=6)
        same(([batch for _, batch in rest[0]], rest[1]), ([b for _, b in whole[0][3:]], whole[1]))


def check_the_step_that_failed_is_taken_again():
    def fail_at(step, trainer, *_):
        if trainer.global_step == step:
            raise ZeroDivisionError

    for make in (
        lambda: DataLoader(Samples(24), 3, shuffle=True),
        lambda: DataLoader(Stream(size=24 // RANKS), 3, replay=RANKS > 1 or None),
    ):
        seen, final = fit(make)
        for done in (len(seen) // EPOCHS + 1, len(seen) // EPOCHS - 1):
            folder = next(_folders)
            failure = LambdaCallback(on_train_batch_start=functools.partial(fail_at, done))
            with pytest.raises(ZeroDivisionError):
                fit(make, callbacks=[failure, OnExceptionCheckpoint(folder)])
            rest, ended = fit(make, folder / "on_exception.ckpt")
            same(rest, seen[done:], done)
            same(ended, final)


def check_a_checkpoint_from_a_signal_handler_does_not_wait_for_a_busy_rank():
    """As on Slurm, where the first rank writes before it meets the others."""

    def save_at_the_signal(make, path, is_busy):
        def on_train_batch_start(trainer, *_):
            if trainer.global_step == 2:
                signal.signal(signal.SIGUSR1, lambda *_: trainer.save_checkpoint(path))
                deadline = time.monotonic() + 30
                while RANK and is_busy and not path.exists():
                    assert time.monotonic() < deadline, "the first rank is waiting for this one"
                    time.sleep(0.01)
                signal.raise_signal(signal.SIGUSR1)

        hook = LambdaCallback(on_train_batch_start=on_train_batch_start)
        saver = ModelCheckpoint(path.parent, save_top_k=0)
        return fit(make, callbacks=[hook, saver], max_epochs=1)[0]

    shared = functools.partial(DataLoader, Samples(), 4, shuffle=True, distributed=True, seed=1)
    private = functools.partial(DataLoader, Samples(), 4, shuffle=True)
    stream = functools.partial(DataLoader, Stream(RANKS), 2, distributed=False)
    with mock.patch("shmres.torch.groups._TIME_TO_COME", 1):
        for make, is_busy in [(shared, True), (private, True), (stream, False)]:
            seen = save_at_the_signal(make, path := next(_folders) / "hpc.ckpt", is_busy)
            same(fit(make, path, max_epochs=1)[0], seen[2:])


def check_the_ranks_share_the_cpus_though_lightning_does_not_say_how_many_there_are():
    with (
        mock.patch.dict(os.environ),
        mock.patch("shmres.loader.plan.available_cpus", return_value=2),
    ):
        os.environ.pop("LOCAL_WORLD_SIZE", None)
        loader, running = DataLoader(Samples(), 4, num_workers=None), trainer(max_epochs=1)
        running.fit(Model(None), loader)
    same(running.train_dataloader.num_workers, 2 // RANKS)


def check_resuming_two_loaders_of_which_one_cycles():
    class Both(Model):
        def training_step(self, batches, number):
            joined = {key: torch.cat([one[key] for one in batches]) for key in batches[0]}
            return super().training_step(joined, number)

        def on_train_batch_start(self, *_):
            if RANK == 0:  # Outside a checkpoint, it must not wait for the others.
                self.trainer.train_dataloader[0].state_dict()

    def make():
        return [DataLoader(Samples(size), 2, shuffle=True) for size in (20, 8)]

    resumes(make, cls=Both)


def check_a_reader_is_split_once_and_resumes():
    def make(**options):
        return DataLoader(reader, 4, records_transform=as_samples, distributed=True, **options)

    def as_samples(got):
        return data.default_collate([sample(int(number)) for number in got.values[:, 0]])

    reader = records()
    covers_every_sample(resumes(make), 48)
    pooled = functools.partial(make, shuffle=True, shuffle_buffer=16, num_workers=1)
    folder = next(_folders)
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=2)
    seen, _ = fit(pooled, callbacks=[saver])
    for done in (2, len(seen) // EPOCHS):
        covers_every_sample(seen[:done] + fit(pooled, folder / f"step={done}.ckpt")[0], 48)
    for loader in (make(), DataLoader(Samples(48), 4, distributed=True)):
        same(numbers(trainer().predict(Validated(make), loader)), numbers(loader))


def check_resuming_epochs_that_are_cut_short():
    resumes(lambda: DataLoader(Samples(), 2, shuffle=True), limit_train_batches=4)


def check_resuming_under_max_steps():
    steps = -(-SIZE // (4 * RANKS))
    resumes(lambda: DataLoader(Samples(), 4, shuffle=True), max_steps=EPOCHS * steps, max_epochs=-1)


def check_resuming_with_a_new_loader_for_each_epoch():
    make = functools.partial(DataLoader, Samples(), 4, shuffle=True, seed=5)
    is_reshuffled(resumes(make, reload_dataloaders_every_n_epochs=1))


def check_a_loader_that_is_pickled_for_a_spawned_rank_still_follows_its_sampler():
    make = functools.partial(DataLoader, Samples(), 4, shuffle=True, seed=1, distributed=True)
    same(fit(lambda: pickle.loads(pickle.dumps(make())), is_inside=False), fit(make))


def check_outside_lightning_the_last_batch_leaves_an_empty_rest():
    first, second = (DataLoader(Samples(8), 4, shuffle=True) for _ in range(2))
    assert len(list(itertools.islice(first, 2))) == 2
    second.load_state_dict(first.state_dict())
    same([len(list(second)), len(list(second))], [0, 2])


def in_fabric(loader, epochs=EPOCHS):
    fabric = lightning.Fabric(**HARDWARE)
    fabric.launch()
    model = layer()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    seen, batches = [], fabric.setup_dataloaders(loader)
    for epoch in range(epochs):
        for batch in batches:
            seen.append((epoch, batch["number"].tolist()))
            optimizer.zero_grad()
            fabric.backward(loss_of(model, batch))
            optimizer.step()
    return seen, weights(model)


def check_fabric_trains_as_with_torchs_and_heals():
    theirs, ours = (cls(Samples(), 4, shuffle=True, num_workers=1) for cls in LOADERS)
    with losing_a_worker():
        outcome = in_fabric(ours)
    same(outcome, in_fabric(theirs))
    is_reshuffled(in_fabric(DataLoader(Samples(), 4, shuffle=True, seed=2))[0])


def check_fabric_resumes_a_distributed_loader_in_its_epoch():
    whole, first, second = (
        DataLoader(Samples(), 4, shuffle=True, seed=2, distributed=True) for _ in range(3)
    )
    seen, _ = in_fabric(whole)
    is_reshuffled(seen)
    in_fabric(first, 1)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    rest, _ = in_fabric(second, 2)
    same([batch for _, batch in rest], [batch for _, batch in seen[len(whole) + 1 :]])


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    run_checks(globals())
