"""Saving and resuming a loader in Lightning's `fit`, whose epochs are not quite the loader's.

Lightning ends an epoch without exhausting the iterator, reads a batch ahead if there is no length,
keeps only the first rank's state, and calls `iter()` before it tells the sampler the epoch.
"""

import contextlib
import dataclasses
import sys
from typing import Any

from shmres.errors import InvalidArgumentError
from shmres.loader import generators
from shmres.loader.failures import is_in_a_signal_handler
from shmres.loader.own_states import is_stateful
from shmres.loader.saved import restore_generators
from shmres.loader.sources.source import tell_epoch
from shmres.torch.frameworks import callers, internals
from shmres.torch.frameworks.every_rank import this_ranks, with_every_ranks
from shmres.torch.frameworks.reading_ahead import ReadingAhead
from shmres.torch.groups import do_all_come, rank_in_group
from shmres.torch.iterator import LoaderIterator

_KEY = "lightning"


@dataclasses.dataclass
class _Memory:
    loaded: dict[str, Any] | None = None
    """The state that was loaded last, if Lightning saved it."""
    reading: ReadingAhead = dataclasses.field(default_factory=lambda: ReadingAhead(2))


def _memory_of(loader: Any) -> _Memory:
    memory: _Memory = vars(loader).setdefault("_shmres_in_lightning", _Memory())
    return memory


def note_loading(loader: Any, state: dict[str, Any]) -> None:
    _memory_of(loader).loaded = state if _KEY in state else None


class RememberingIterator(LoaderIterator):
    """It knows where it stood before the batches that Lightning may not have trained on."""

    def __next__(self) -> Any:
        return self._reading.take(self._engine, super().__next__)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)
        self._reading = _memory_of(loader).reading
        self._reading.start(loader)


def fit_training_on(loader: Any, method: str = "") -> Any:
    """Lightning's loop, if it is calling and this is one of its training loaders."""
    fit = callers.fit_loop(method)
    return fit if fit and any(one is loader for one in internals.loaders_of_fit(fit)) else None


def state_in_fit(loader: Any, fit: Any) -> dict[str, Any]:
    """Lightning makes a checkpoint on every rank, so the first one's can hold them all."""
    batches, epochs = fit.epoch_loop.batch_progress, fit.epoch_progress.current
    is_within_a_step = batches.current.ready > batches.current.processed
    is_over = batches.is_last_batch and not is_within_a_step
    reading, position = _memory_of(loader).reading, None
    to_make_again: Any = tuple(reading.to_make_again)
    if is_over:
        position = loader._shmres_engine.position_after_its_epoch(loader._shmres_agreed_plan())
    elif ahead := min(len(reading), is_within_a_step + internals.fit_reads_ahead(fit)):
        position, to_make_again = reading.before(ahead)
    # After a signal or an exception, other ranks may be busy, or at another step.
    is_sudden = rank_in_group()[1] > 1 and (sys.exception() or is_in_a_signal_handler())
    is_alone = bool(is_sudden) and not do_all_come(f"checkpoint {batches.total.processed}")
    state: dict[str, Any] = loader._shmres_state_at(position, is_alone=is_alone)
    state[_KEY] = {
        "batches": batches.total.processed,
        "next epoch": epochs.started if is_over else None,
        "generators": dict(generators.save(generators.the_globals())),
        "read ahead": to_make_again,
        "rank": rank_in_group()[0],
    }
    return state if is_alone else with_every_ranks(state, (_KEY,))


def before_iter(loader: Any) -> None:
    """Until a resumed run has trained, Lightning may drop iterators."""
    if not (fit := fit_training_on(loader)):
        return
    ours = [one for one in internals.loaders_of_fit(fit) if hasattr(one, "_shmres_extras")]
    if loader is ours[0]:  # All are put back before any draws from a generator that they share.
        for one in ours:
            _resume(one, fit)
        if not callers.fit_loop("run"):
            _set_up_again_when_it_runs(fit)


def _set_up_again_when_it_runs(fit: Any) -> None:
    """To estimate its steps, Lightning starts the loaders before it has read their states, and it
    would never come back to those."""

    def setup_data() -> None:
        if callers.fit_loop("run"):
            del fit.setup_data
            if fit.is_resuming and internals.states_unused_by_fit(fit):
                internals.load_states_and_start_again(fit)
        type(fit).setup_data(fit)

    if fit.trainer.ckpt_path is not None:
        fit.setup_data = setup_data


def _resume(loader: Any, fit: Any) -> None:
    memory, engine, epochs = _memory_of(loader), loader._shmres_engine, fit.epoch_progress.current
    state = this_ranks(memory.loaded or _unused_state(loader, fit))
    saved = state.get(_KEY)
    if not saved or saved["batches"] != fit.epoch_loop.batch_progress.total.processed:
        memory.loaded = None
        if fit.is_resuming and not (engine.is_loaded or engine.has_run):
            _tell_samplers(loader, epochs.processed)
        return
    is_ours = saved["rank"] == rank_in_group()[0]
    if saved["next epoch"] is not None:
        if epochs.ready == epochs.processed:
            internals.start_fit_at_an_epoch(fit)
        _start_whole(loader, state, state["epoch"], saved["next epoch"])
    elif memory.loaded:
        memory.loaded = None
        memory.reading.to_make_again = list(saved.get("read ahead", ())) if is_ours else []
    else:  # It was stopped within an epoch, which Lightning counts as done.
        _start_whole(loader, state, state["epoch"] + 1, epochs.processed)
    if is_ours:  # Later epochs draw their orders and seeds from these.
        restore_generators(loader._shmres_plan(), state, saved["generators"])


def _start_whole(loader: Any, state: Any, epoch: int, lightnings_epoch: int) -> None:
    with contextlib.suppress(InvalidArgumentError):  # Between epochs the data may change.
        loader.load_state_dict(state)
    loader._shmres_engine.choose_epoch(loader._shmres_plan(), epoch)
    _tell_samplers(loader, lightnings_epoch)


def _tell_samplers(loader: Any, epoch: int) -> None:
    for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        tell_epoch(sampler, epoch)


def _unused_state(loader: Any, fit: Any) -> dict[str, Any]:
    loaders = filter(is_stateful, internals.loaders_of_fit(fit))
    pairs = zip(loaders, internals.states_unused_by_fit(fit), strict=False)
    return next((state for one, state in pairs if one is loader and isinstance(state, dict)), {})
