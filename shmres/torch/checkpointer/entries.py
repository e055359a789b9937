"""The objects that are saved: which are the same on all ranks, and whether a state fits one."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils import data

from shmres.errors import InvalidArgumentError
from shmres.loader.loader import Loader
from shmres.loader.own_states import is_stateful
from shmres.torch.checkpointer import internals, shards, trees
from shmres.torch.checkpointer.notes import Notes
from shmres.torch.groups import rank_in_group
from shmres.torch.internals import has_own_loading

Entries = dict[str, Any]


def checked(objects: Any) -> Entries:
    if not (isinstance(objects, Mapping) and all(type(name) is str for name in objects)):
        raise InvalidArgumentError(
            f'Checkpointer: give the objects by name, as in {{"model": model}}, not as this '
            f"{type(objects).__name__}"
        )
    for name, one in objects.items():
        if is_stateful(one):
            continue
        for route, leaf in trees.leaves(one):
            _check_leaf(name + trees.in_words(route), leaf)
        if not isinstance(one, dict):
            raise InvalidArgumentError(
                f"Checkpointer: {name!r} is of type {type(one).__name__}, which has no "
                f"state_dict() and load_state_dict(); keep it in a dict and use it from there, "
                f"since restore() may put a new object in its place"
            )
    return dict(objects)


def _check_leaf(where: str, leaf: Any) -> None:
    if is_stateful(leaf):
        raise InvalidArgumentError(
            f"Checkpointer: {where} has a state_dict(), so give it a name of its own"
        )
    if isinstance(leaf, data.DataLoader):
        raise InvalidArgumentError(
            f"Checkpointer: {where} is torch's DataLoader, which cannot save its place in an "
            f"epoch; import DataLoader from shmres.torch, and give it a name of its own"
        )


def state_of(entry: Any) -> Any:
    return _unwrapped(entry).state_dict() if is_stateful(entry) else entry


def load(entries: Entries, states: dict[str, Any]) -> None:
    """It takes their states out of `states`. A dict never overwrites weights that it only views."""
    claims: trees.Claims = {}
    for name, entry in entries.items():
        if not is_stateful(entry):
            trees.claim(entry, states[name], claims)
        if not (isinstance(entry, Optimizer) or is_loader(entry)):
            saved = dict(trees.leaves(states[name]))
            for route, live in trees.leaves(state_of(entry)):
                if isinstance(live, torch.Tensor) and (is_stateful(entry) or live.requires_grad):
                    trees.claim(live, saved.get(route), claims)
    for name, entry in entries.items():
        if is_stateful(entry):
            _unwrapped(entry).load_state_dict(states.pop(name))
        else:
            trees.refilled(entry, states.pop(name), claims)


def is_loader(entry: Any) -> bool:
    return isinstance(entry, Loader | data.DataLoader | data.Sampler)


def parameter_shapes(entry: Any) -> list[list[list[int]]] | None:
    """An optimizer's state does not tell them, and it would load that of any model."""
    if not isinstance(entry, Optimizer):
        return None
    return [[list(one.shape) for one in group["params"]] for group in entry.param_groups]


def optimizer_classes(entries: Entries) -> dict[str, str]:
    """An optimizer would load the state of another class, and fail only at its next step."""
    return {name: _class_of(one) for name, one in entries.items() if isinstance(one, Optimizer)}


def tensors_in(entries: Entries) -> Iterator[Any]:
    for entry in entries.values():
        if isinstance(entry, Optimizer):
            yield from _parameters(entry)
        elif not is_loader(entry):
            yield from (leaf for _, leaf in trees.leaves(state_of(entry)))


def same_on_all(entries: Entries) -> list[str]:
    """The names of those of which that can be proved."""
    modules = {name: one for name, one in entries.items() if _is_replicated(one)}
    if not modules:
        return []
    known = {id(parameter) for one in modules.values() for parameter in one.parameters()}
    return [
        name
        for name, one in entries.items()
        if name in modules
        or (
            isinstance(one, Optimizer)
            and type(one).__module__.startswith("torch.optim.")
            and known.issuperset(map(id, _parameters(one)))
        )
    ]


def check_fit(name: str, entry: Any, saved: Any, notes: Notes) -> None:
    """The notes are those of the file that `saved` is from."""
    cls = (notes.optimizers or {}).get(name)
    if isinstance(entry, Optimizer) and cls not in (None, _class_of(entry)):
        _refuse(f"{name} is of class {_class_of(entry)} here, but {cls}")
    if isinstance(entry, torch.amp.GradScaler) and entry.is_enabled() and not saved:
        _refuse(f"{name} is enabled here, but not")
    if (shapes := notes.parameter_shapes.get(name)) != (now := parameter_shapes(entry)):
        old, new = dict(trees.leaves(shapes)), dict(trees.leaves(now))
        at = next((key[:2] for key in (*old, *new) if old.get(key) != new.get(key)), ())
        was, here = ([n for key, n in one.items() if key[:2] == at] for one in (old, new))
        _refuse(f"{name}'s parameter {at} (group, place) has shape {here} here, but {was}")
    if isinstance(entry, Optimizer) or is_loader(entry):
        return
    live = state_of(entry)
    if isinstance(entry, Module | dict) and not isinstance(saved, dict):
        _refuse(f"{name} has a dict for a state here, but a {type(saved).__name__}")
    if isinstance(entry, Module):
        for key in live.keys() ^ saved.keys():
            if not _adapts(entry, key):
                _refuse(f"{name}[{key!r}] is " + ("here, but not" if key in live else "only"))
    theirs = dict(trees.leaves(saved))
    for route, ours in trees.leaves(live):
        other, where = theirs.get(route), name + trees.in_words(route)
        if not (isinstance(ours, torch.Tensor) and isinstance(other, torch.Tensor)):
            continue
        if shards.split_of(ours) != shards.split_of(other):
            raise InvalidArgumentError(f"{where} was split in another way; {shards.RESHARD}")
        if torch.nn.parameter.is_lazy(ours) or ours.shape == other.shape:
            continue
        if not (_adapts(entry, route[0]) if isinstance(entry, Module) else ours.numel() == 0):
            _refuse(f"{where} has shape {tuple(ours.shape)} here, but {tuple(other.shape)}")


def _refuse(difference: str) -> None:
    raise InvalidArgumentError(
        f"{difference} in the checkpoint; build it as it was, or use another folder"
    )


def _adapts(module: Module, key: str) -> bool:
    """Whether its module has its own way to load it, as torch's observers have."""
    module = _unwrapped(module)
    try:
        owner = module.get_submodule(key.rpartition(".")[0])
    except AttributeError:
        return False
    is_parameter = isinstance(getattr(owner, key.rpartition(".")[2], None), torch.nn.Parameter)
    is_stock = type(owner).__module__.startswith(("torch.nn.", "torch.distributed."))
    return has_own_loading(owner) and not (is_stock or is_parameter)


def _class_of(optimizer: Optimizer) -> str:
    """Without the wrapper that Lightning or Accelerate puts around it."""
    inner = getattr(optimizer, "optimizer", None)
    return _class_of(inner) if isinstance(inner, Optimizer) else type(optimizer).__name__


def _parameters(optimizer: Optimizer) -> list[Any]:
    return [one for group in optimizer.param_groups for one in group["params"]]


def _unwrapped(entry: Any) -> Any:
    """Without what DistributedDataParallel and `torch.compile` put before its names."""
    entry = internals.uncompiled(entry)
    return _unwrapped(entry.module) if isinstance(entry, DistributedDataParallel) else entry


def _is_replicated(entry: Any) -> bool:
    """Its buffers may differ, but each step begins by giving all ranks the first one's."""
    if not isinstance(entry := internals.uncompiled(entry), DistributedDataParallel):
        return False
    if entry.process_group.size() < rank_in_group()[1] or internals.lets_ranks_drift(entry):
        return False
    for module in entry.modules():
        has_extra = type(module).get_extra_state is not Module.get_extra_state
        if has_extra or not (entry.broadcast_buffers or not list(module.buffers(recurse=False))):
            return False
    return not entry.parameters_to_ignore
