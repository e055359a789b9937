"""Saving and resuming a loader in Lightning's `fit`, whose epochs are not quite the loader's.

Lightning ends an epoch without exhausting the iterator, reads a batch ahead if there is no length,
keeps only the first rank's state, and calls `iter()` before it tells the sampler the epoch.
"""

import collections
import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from shmres.errors import InvalidArgumentError
from shmres.loader import generators
from shmres.loader.bookmark import is_stateful
from shmres.loader.progress import Progress
from shmres.loader.sources.fetcher import tell_epoch
from shmres.torch import callers, internals
from shmres.torch.every_rank import this_ranks, with_every_ranks
from shmres.torch.iterator import LoaderIterator, stock_config
from shmres.torch.ranks import rank_in_group

if TYPE_CHECKING:
    from shmres.torch.data_loader import DataLoader

KEY = "lightning"


class RememberingIterator(LoaderIterator):
    """It knows where it stood before the batches that Lightning may not have trained on."""

    def __next__(self) -> Any:
        self.moments.append(self._engine.moment())
        return super().__next__()

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)
        self.moments: collections.deque[Progress] = loader._shmres_extras.moments
        self.moments.clear()


def fit_training_on(loader: "DataLoader[Any]", method: str = "") -> Any:
    """Lightning's loop, if it is calling and this is one of its training loaders."""
    fit = callers.fit_loop(method)
    return fit if fit and any(one is loader for one in internals.loaders_of_fit(fit)) else None


def state_in_fit(loader: "DataLoader[Any]", fit: Any) -> dict[str, Any]:
    """Lightning makes a checkpoint on every rank, so the first one's can hold them all."""
    batches, epochs = fit.epoch_loop.batch_progress, fit.epoch_progress.current
    is_within_a_step = batches.current.ready > batches.current.processed
    is_over = batches.is_last_batch and not is_within_a_step
    moments, moment = loader._shmres_extras.moments, loader._shmres_engine.moment()
    if is_over:
        # A sampler's generators are put back as they are now, so only its own state must be run on.
        kept = moment.generators if moment.place.sampler.snapshot else []
        moment = dataclasses.replace(moment, finished=True, generators=kept)
    elif ahead := min(len(moments), is_within_a_step + internals.fit_reads_ahead(fit)):
        moment = moments[-ahead]
    state = loader._state_at(moment)
    state[KEY] = {
        "batches": batches.total.processed,
        "next epoch": epochs.started if is_over else None,
        "generators": generators.save(_generators(loader) if is_over else ()),
        "rank": rank_in_group()[0],
    }
    # The other ranks may not have had the exception, and then would never answer.
    return state if sys.exception() else with_every_ranks(state, (KEY,))


def resume_in_fit(loader: "DataLoader[Any]", fit: Any) -> None:
    """Before each `iter()`. Until a resumed run has trained, Lightning may drop iterators."""
    ours = [one for one in internals.loaders_of_fit(fit) if hasattr(one, "_shmres_extras")]
    if loader is ours[0]:  # All are put back before any draws from a generator that they share.
        for one in ours:
            _resume(one, fit)


def _resume(loader: "DataLoader[Any]", fit: Any) -> None:
    extras, epochs = loader._shmres_extras, fit.epoch_progress.current
    state = this_ranks(extras.loaded or _unused_state(loader, fit))
    saved = state.get(KEY)
    if not saved or saved["batches"] != fit.epoch_loop.batch_progress.total.processed:
        extras.loaded, moment = None, loader._shmres_engine.moment()
        if fit.is_resuming and not (moment.was_loaded or moment.has_run):
            _tell_samplers(loader, epochs.processed)
        return
    if saved["next epoch"] is not None:
        if epochs.ready == epochs.processed:
            internals.start_fit_at_an_epoch(fit)
        _start_whole(loader, state, state["epoch"], saved["next epoch"])
    elif extras.loaded:
        extras.loaded = None
    else:  # It was stopped within an epoch, which Lightning counts as done.
        _start_whole(loader, state, state["epoch"] + 1, epochs.processed)
    if saved["rank"] == rank_in_group()[0]:  # Later epochs draw their orders and seeds from these.
        generators.restore(saved["generators"], _generators(loader))


def _start_whole(loader: "DataLoader[Any]", state: Any, epoch: int, lightnings_epoch: int) -> None:
    with contextlib.suppress(InvalidArgumentError):  # Between epochs the data may change.
        loader.load_state_dict(state)
    loader._shmres_engine.choose_epoch(epoch)
    _tell_samplers(loader, lightnings_epoch)


def _tell_samplers(loader: "DataLoader[Any]", epoch: int) -> None:
    for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        tell_epoch(sampler, epoch)


def _unused_state(loader: "DataLoader[Any]", fit: Any) -> dict[str, Any]:
    loaders = filter(is_stateful, internals.loaders_of_fit(fit))
    pairs = zip(loaders, internals.states_unused_by_fit(fit), strict=False)
    return next((state for one, state in pairs if one is loader and isinstance(state, dict)), {})


def _generators(loader: "DataLoader[Any]") -> Sequence[Any]:
    sampling = stock_config(loader).sampling
    return sampling.generators if sampling else ()
