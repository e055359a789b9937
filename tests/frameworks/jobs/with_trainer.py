"""The Trainer of transformers."""

import functools
import itertools
import warnings

import pytest
import torch
import transformers
from parts import (
    FOLDER,
    LOADERS,
    RANKS,
    SIZE,
    PlainSamples,
    Samples,
    datasets_stream,
    heals_unchanged,
    layer,
    losing_a_worker,
    loss_of,
    run_checks,
    same,
    weights,
)

from shmres.errors import InvalidArgumentError
from shmres.torch import DataLoader

_folders = (FOLDER / f"checkpoints-{number}" for number in itertools.count())


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = layer(), []

    def forward(self, x, y, number):
        self.seen.append(number.tolist())
        return {"loss": loss_of(self.layer, {"x": x, "y": y}), "number": number}


def trainer(dataset=None, make=None, is_prepared=True, **options):
    class OwnLoaders(transformers.Trainer):
        def get_train_dataloader(self, *_):
            return self.accelerator.prepare(make()) if is_prepared else make()

        get_test_dataloader = get_train_dataloader

    defaults = {"num_train_epochs": 3, "save_strategy": "no", "dataloader_num_workers": 1}
    arguments = transformers.TrainingArguments(
        next(_folders),
        per_device_train_batch_size=4,
        learning_rate=0.1,
        use_cpu=True,
        ddp_backend="gloo" if RANKS > 1 else None,
        report_to="none",
        disable_tqdm=True,
        label_names=["y"],
        **defaults | options,
    )
    cls = OwnLoaders if make else transformers.Trainer
    return cls(Model(), arguments, train_dataset=dataset or Samples())


def train(*arguments, checkpoint=None, **options):
    ours = trainer(*arguments, **options)
    ours.train(checkpoint)
    return ours.model.seen, weights(ours.model)


def resumes(make, **options):
    first = trainer(make=make, save_strategy="steps", save_steps=1, **options)
    first.train()
    first.accelerator.wait_for_everyone()
    seen, steps = first.model.seen, len(first.model.seen) // 3
    assert seen[:steps] != seen[steps : 2 * steps]
    for done in (steps, steps + 2):
        checkpoint = f"{first.args.output_dir}/checkpoint-{done}"
        outcome = train(make=make, checkpoint=checkpoint, **options)
        same(outcome, (seen[done:], weights(first.model)), done)


def check_installed_trainer_loses_a_worker():
    heals_unchanged(lambda: train(Samples(), gradient_accumulation_steps=2))


def check_installed_trainer_loses_a_worker_of_a_datasets_stream():
    heals_unchanged(lambda: train(datasets_stream(2, is_shuffled=True), max_steps=10), ranks=[0])
    apart = {"accelerator_config": {"dispatch_batches": False}}
    heals_unchanged(lambda: train(datasets_stream(1), max_steps=10, **apart))


def check_ours_trains_as_torchs_and_heals():
    theirs, ours = (functools.partial(cls, Samples(), 4, True, num_workers=1) for cls in LOADERS)
    with losing_a_worker():
        outcome = train(make=ours, gradient_accumulation_steps=2)
    same(outcome, train(make=theirs, gradient_accumulation_steps=2))


def check_predictions_have_each_sample_once():
    ours = trainer(make=lambda: DataLoader(Samples(), 4))
    same(ours.predict(Samples()).predictions.tolist(), list(range(SIZE)))


def check_resuming_by_skipping():
    """The Trainer saves nothing of the loader, so the samples must not be random."""
    for options in [{}, {"seed": 1}, {"distributed": True}]:
        resumes(functools.partial(DataLoader, PlainSamples(), 4, shuffle=True, **options))


def check_resuming_a_distributed_loader_that_was_never_prepared():
    make = functools.partial(DataLoader, PlainSamples(), 4, shuffle=True, seed=1, distributed=True)
    resumes(make, is_prepared=False)


def check_resuming_augmented_samples_from_a_state():
    def make():
        return DataLoader(Samples(), 4, shuffle=True, num_workers=2, transform=dict)

    class Saver(transformers.TrainerCallback):
        def on_save(self, arguments, state, control, train_dataloader, **_):
            states[state.global_step] = train_dataloader.state_dict()

    def loaded(loader, _):
        loader.load_state_dict(states[done])
        return loader

    states, first = {}, trainer(make=make, save_strategy="steps", save_steps=1)
    first.add_callback(Saver())
    first.train()
    first.accelerator.wait_for_everyone()
    done = len(first.model.seen) // 3 + 2
    checkpoint, second = f"{first.args.output_dir}/checkpoint-{done}", trainer(make=make)
    with pytest.raises(InvalidArgumentError, match="would ignore transform="):
        train(make=make, checkpoint=checkpoint)
    second.get_resumed_dataloader = loaded
    second.train(checkpoint)
    same(second.model.seen, first.model.seen[done:])
    same(weights(second.model), weights(first.model))


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    run_checks(globals())
