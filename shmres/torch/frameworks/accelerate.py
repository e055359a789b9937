"""A loader through `accelerator.prepare()`, which would otherwise swap it for one of torch's.

Accelerate prepares a stand-in as it would any loader. Ours takes on the stand-in's dataset and
samplers, and feeds Accelerate's own wrapper, which moves the batches and tracks the epoch's end.
"""

import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import itertools
import math
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch.distributed as dist
from torch.utils import data

from shmres.errors import FailedPreconditionError, InvalidArgumentError
from shmres.loader import generators
from shmres.loader.engine import Engine
from shmres.loader.plan import checked_epoch
from shmres.torch.frameworks import callers, internals
from shmres.torch.frameworks.every_rank import first_ranks, this_ranks, with_every_ranks
from shmres.torch.frameworks.reading_ahead import ReadingAhead
from shmres.torch.frameworks.samplers import SeededSampler
from shmres.torch.groups import rank_in_group
from shmres.torch.iterator import installed_limits

_PREPARING = "accelerate.accelerator.Accelerator.prepare_data_loader"
_SKIPPING = "accelerate.data_loader.skip_first_batches"
_REBUILDING = "accelerate.data_loader.prepare_data_loader"
_SIZING = "accelerate.accelerator.Accelerator._prepare_deepspeed"
_SPLIT = "dataset", "sampler", "batch_sampler", "batch_size", "drop_last", "generator"
_IS_LAST, _READ_AHEAD = "ends its epoch", "read ahead"


class PreparedWhenAsked:
    """Accelerate asks a loader whether it is prepared just before it would replace it."""

    def __get__(self, loader: Any, cls: type) -> bool:
        function, variables = callers.reader_of_attribute()
        if loader is None or function != _PREPARING:
            return False
        try:
            more = variables["device_placement"], variables["slice_fn_for_dispatch"]
            _prepare(loader, variables["self"], *more)
        except (AttributeError, KeyError) as error:  # Accelerate would take the first for a no.
            raise FailedPreconditionError(
                f"DataLoader: accelerator.prepare() failed with {error!r}; if torch's DataLoader "
                f"passes, upgrade shmres, or use that with shmres.torch.install()"
            ) from error
        return True


class GuardedFromCopying:
    """An attribute that Accelerate reads only to build one of torch's loaders in place of ours."""

    def __set_name__(self, cls: type, name: str) -> None:
        self._name = name

    def __set__(self, loader: Any, value: Any) -> None:
        vars(loader)[self._name] = value

    def __get__(self, loader: Any, cls: type) -> Any:
        if loader is None:
            return self
        function, _ = callers.reader_of_attribute()
        if function == _REBUILDING:
            _refuse("prepare_data_loader() would swap it for torch's; use accelerator.prepare()")
        if function == _SKIPPING and (lost := _unknown_to_torch(loader)):
            _refuse(
                f"skip_first_batches() builds one of torch's loaders, which would ignore {lost}; "
                f"resume with state_dict() and load_state_dict()"
            )
        return vars(loader)[self._name]


def _unknown_to_torch(loader: Any) -> str:
    extras = loader._shmres_extras
    if extras.source:
        return "that the source is a reader or a function"
    if isinstance(loader.dataset, data.IterableDataset) and len(extras.ranks.guess()) > 1:
        return "distributed="
    names = extras.keywords.keys() - {"pad_value", "replay", "snapshot_every_n_steps"}
    names -= {name for name in names if extras.keywords[name] == installed_limits.get(name)}
    return ", ".join(f"{name}=" for name in sorted(names) if extras.keywords[name])


def _prepare(loader: Any, accelerator: Any, to_device: Any, slice_fn: Any) -> None:
    extras = loader._shmres_extras
    if accelerator.distributed_type in ("XLA", "MEGATRON_LM"):
        _refuse(f"it cannot be prepared for {accelerator.distributed_type}; use torch's DataLoader")
    if loader._shmres_engine.is_loaded:
        _refuse("its state was loaded before accelerator.prepare(); load it afterwards")
    epoch = loader._shmres_engine.next_epoch if extras.has_own_order else 0
    batch_size = loader.batch_size
    if extras.ranks.is_distributed and extras.ranks.group is None:
        _split_over_the_mesh(loader, internals.mesh_of(accelerator))
    if extras.is_unsplit:
        wrapper = _wrapper_of_unsplit(loader, accelerator, to_device)
    else:
        wrapper = _wrapper_of_stand_in(loader, accelerator, to_device, slice_fn)
        _take_on_split(loader, wrapper)
    wrapper.iteration = epoch
    wrapper.base_dataloader = _Feed(wrapper.base_dataloader)
    cls: type = type(loader)
    loader.__class__ = _prepared_class(cls)
    vars(loader).update(
        _wrapper=wrapper,
        _given_batch_size=batch_size,
        _reading=ReadingAhead(),
        use_stateful_dataloader=accelerator.use_stateful_dataloader,
    )


def _split_over_the_mesh(loader: Any, mesh: Any) -> None:
    """Neighbours that are parallel in tensors or in context get the same batches."""
    names = {"tp", "cp"} & set(mesh.mesh_dim_names) if mesh else ()
    if (twins := math.prod(mesh[name].size() for name in names)) > 1:
        loader._shmres_engine.agree(loader._shmres_agreed_plan())  # on one seed, for all groups
        loader._shmres_engine.disband()
        loader._shmres_extras.ranks.regroup(_group_across(dist.group.WORLD, twins))


@functools.lru_cache(1)
def _group_across(world: object, twins: int) -> Any:
    ranks = [list(range(first, dist.get_world_size(), twins)) for first in range(twins)]
    return dist.new_subgroups_by_enumeration(ranks)[0]  # type: ignore[no-untyped-call]


def _wrapper_of_unsplit(loader: Any, accelerator: Any, to_device: Any) -> Any:
    for name in ("split_batches", "dispatch_batches"):
        if getattr(accelerator, name) and accelerator.num_processes > 1:
            _refuse(
                f"{name}=True cannot be honoured, as a loader is never split again if it has "
                f"distributed=, or a reader or a function as its source"
            )
    to_device = accelerator.device_placement if to_device is None else to_device
    wrapper = importlib.import_module("accelerate.data_loader").DataLoaderShard(
        (),
        device=accelerator.device if to_device else None,
        _non_blocking=accelerator.non_blocking,
        _drop_last=True,  # so that it does not work out a remainder for a split of its own
    )
    wrapper.base_dataloader = _stand_in(loader)
    return wrapper


def _wrapper_of_stand_in(loader: Any, accelerator: Any, to_device: Any, slice_fn: Any) -> Any:
    is_seeded, config = loader._shmres_extras.has_own_order, accelerator.dataloader_config
    if is_seeded and not loader._shmres_extras.has_own_seed:  # The ranks must split one order.
        share = importlib.import_module("accelerate.utils").broadcast_object_list
        loader._shmres_engine.seed = share([loader._shmres_engine.seed])[0]
    helper = copy.copy(accelerator)
    internals.forget_loaders(helper)
    helper.dataloader_config = dataclasses.replace(
        config,
        use_stateful_dataloader=False,
        use_seedable_sampler=config.use_seedable_sampler and not is_seeded,
    )
    wrapper = helper.prepare_data_loader(_stand_in(loader), to_device, slice_fn)
    if isinstance(loader.sampler, SeededSampler) and wrapper.batch_sampler is not None:
        wrapper.set_sampler(loader.sampler)  # where set_epoch finds it after skip_first_batches
    return wrapper


def _stand_in(loader: Any) -> Any:
    names = inspect.signature(data.DataLoader).parameters.keys() | {"in_order"}
    return types.SimpleNamespace(**{n: getattr(loader, n) for n in names if hasattr(loader, n)})


def _take_on_split(loader: Any, wrapper: Any) -> None:
    extras, engine = loader._shmres_extras, loader._shmres_engine
    engine.stop_workers()
    # A seeded sampler keeps the old engine, for its seed and its epoch.
    vars(loader).update({name: getattr(wrapper, name) for name in _SPLIT}, _iterator=None)
    loader._shmres_engine, extras.torchs_sampler = Engine(engine.seed), None
    if not isinstance(loader.dataset, data.IterableDataset):
        extras.has_sampler, extras.has_own_order = True, False


class _Feed:
    """What Accelerate's wrapper takes for its loader. It has no state to be asked for each step."""

    def __init__(self, stand_in: Any) -> None:
        self.stand_in = stand_in
        self.starts: list[Callable[[], Iterator[Any]]] = []

    def __iter__(self) -> Iterator[Any]:
        return self.starts.pop()()

    def __len__(self) -> int:
        return len(self.stand_in)

    def __getattr__(self, name: str) -> Any:
        if name == "stand_in":
            raise AttributeError(name)
        return getattr(self.stand_in, name)


class _BatchSize:
    """It is None once the batches are split, but DeepSpeed's "auto" wants the given one."""

    def __set__(self, loader: Any, value: Any) -> None:
        vars(loader)["batch_size"] = value

    def __get__(self, loader: Any, cls: type) -> Any:
        if loader is None:
            return self
        is_sizing = callers.reader_of_attribute()[0] == _SIZING
        return vars(loader)["_given_batch_size" if is_sizing else "batch_size"]


class Prepared:
    """Goes ahead of a loader's own class, once Accelerate has prepared it."""

    _is_accelerate_prepared = True
    batch_size = _BatchSize()
    _wrapper: Any
    _reading: ReadingAhead
    """It has the batches that the wrapper has read ahead, while there are any."""
    _epoch_with_nothing_left: int | None = None
    _has_drawn_its_seeds = False
    """In the saved run, on a rank that is only dispatched to and so loads no state."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """By this, `skip_first_batches` knows to keep the device and the end of the epoch."""
        return type(self._wrapper)

    def __getattr__(self, name: str) -> Any:
        if name == "_wrapper" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._wrapper, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[1],), vars(self)

    def __len__(self: Any) -> int:
        is_unsplit = self._shmres_extras.is_unsplit
        return int(super().__len__()) if is_unsplit else len(self._wrapper)  # type: ignore[misc]

    def __iter__(self: Any) -> Any:
        wrapper = self._wrapper
        self._reading.start(self)
        skipped, self._epoch_with_nothing_left = self._epoch_with_nothing_left, None
        if skipped == wrapper.iteration:
            wrapper.iteration += 1
            return
        wrapper.base_dataloader.starts.append(self._start)
        for batch in wrapper:
            if wrapper.end_of_dataloader and self._shmres_extras.is_unsplit:
                wrapper.remainder = self._samples_in_last_step()
            yield batch
        self._reading.forget()

    @property
    def total_batch_size(self: Any) -> int:
        if not self._shmres_extras.is_unsplit:
            return int(self._wrapper.total_batch_size)
        return (
            int(getattr(self.batch_sampler, "batch_size", 1))
            * rank_in_group(self._shmres_extras.ranks.group)[1]
        )

    def set_epoch(self: Any, epoch: int) -> None:
        """As Accelerate's does, it leaves the order to the sampler."""
        self._wrapper.set_epoch(checked_epoch(epoch))

    def state_dict(self: Any) -> dict[str, Any]:
        """Every rank must call it, and load what it got."""
        is_last = len(self._reading) > 0 and self._wrapper.end_of_dataloader
        is_ahead = len(self._reading) > 0 and not is_last
        position, ahead = self._reading.before(len(self._reading)) if is_ahead else (None, ())
        state: dict[str, Any] = self._shmres_state_at(position)
        state[_IS_LAST] = is_last or self._epoch_with_nothing_left is not None
        state[_READ_AHEAD] = ahead or tuple(self._reading.to_make_again)
        if self._is_dispatched():
            return first_ranks(state)
        if self.use_stateful_dataloader:  # `save_state` has all ranks write one file at once.
            return first_ranks(with_every_ranks(state, (_IS_LAST, _READ_AHEAD)))
        return state

    def load_state_dict(self: Any, state: dict[str, Any]) -> None:
        if isinstance(state, dict) and not state:
            return
        state = this_ranks(state)
        is_last = state.get(_IS_LAST, False)
        if self._is_dispatched() and self._wrapper.state.process_index:
            self._has_drawn_its_seeds = any(state["delivered"]) and not is_last
        else:
            super().load_state_dict(state)  # type: ignore[misc]
        self._reading.forget()
        plan, savers = self._shmres_plan(), len(state["nodes of ranks"])
        is_ours = savers == len(plan.ranks) and (
            savers > 1 or state.get("saved by") == plan.job_rank[0]
        )
        self._reading.to_make_again = list(state.get(_READ_AHEAD, ())) if is_ours else []
        self._wrapper.iteration = state["epoch"] - is_last
        self._epoch_with_nothing_left = self._wrapper.iteration if is_last else None

    def _is_dispatched(self) -> bool:
        return hasattr(self._wrapper, "slice_fn")

    def _start(self: Any) -> Iterator[Any]:
        wrapper = self._wrapper
        if self._shmres_extras.is_unsplit:
            self._shmres_engine.set_epoch(self._shmres_plan(), wrapper.iteration)
        else:  # As with torch's loader, persistent workers are not told.
            self._shmres_engine.choose_epoch(self._shmres_plan(), wrapper.iteration)
        joins = self._is_dispatched() and not (wrapper.split_batches or wrapper.submesh_tp)
        with generators.kept() if self._has_drawn_its_seeds else contextlib.nullcontext():
            batches, self._has_drawn_its_seeds = super().__iter__(), False  # type: ignore[misc]
        noting: Iterator[Any] = self._noting(batches, wrapper.state.num_processes if joins else 1)
        return noting

    def _noting(self: Any, batches: Iterator[Any], each_step: int) -> Iterator[Any]:
        for count in itertools.count():
            if count % each_step == 0:
                self._reading.forget()
            try:
                batch = self._reading.take(self._shmres_engine, batches.__next__)
            except StopIteration:
                return
            yield batch

    def _samples_in_last_step(self: Any) -> int:
        """Over all ranks, if `gather_for_metrics` must drop repeated ones after them. Else -1."""
        plan = self._reading.plan_of_the_epoch(self._shmres_plan())
        is_mixed = plan.shuffle_size or not plan.source.takes_keys
        if plan.remainder != "repeat" or is_mixed or plan.drop_last:
            return -1
        ranks, share = len(plan.ranks), len(plan.share)
        last, repeated = (share - 1) % plan.batch_size + 1, share * ranks - plan.divided
        if repeated > last:
            warnings.warn(
                f"DataLoader: gather_for_metrics() cannot drop the {repeated} samples that were "
                f'repeated to even out the ranks; for exact metrics use remainder="uneven"',
                RuntimeWarning,
                stacklevel=3,
            )
            return -1
        return int(last * ranks - repeated)


@functools.cache
def _prepared_class(cls: type) -> type:
    return type(cls.__name__, (Prepared, cls), {"__module__": cls.__module__})


def _blank(cls: type) -> Any:
    return object.__new__(_prepared_class(cls))


def _refuse(reason: str) -> NoReturn:
    raise InvalidArgumentError(f"DataLoader: {reason}")
