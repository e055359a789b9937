"""All that touches torch's private names, so that a new release of torch is checked in one file."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import dataloader

# What shmres knows how to honour. Any other argument would be ignored, silently.
_ARGUMENTS = {
    *("self", "dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers"),
    *("collate_fn", "pin_memory", "drop_last", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers", "pin_memory_device"),
    "in_order",
}
_NEEDED = {
    "dataloader": ("_BaseDataLoaderIter", "DataLoader._get_iterator", "DataLoader._index_sampler"),
    "_utils.worker": ("WorkerInfo", "_worker_info"),
    "_utils.collate": (
        "default_collate_fn_map",
        *(f"collate_{kind}_fn" for kind in ("tensor", "numpy_array", "int", "float")),
    ),
    "_utils.pin_memory": ("pin_memory",),
}

BaseIterator: Any = getattr(dataloader, "_BaseDataLoaderIter", object)


def what_is_unknown() -> str | None:
    """How this torch's DataLoader differs from those that shmres was written for, if it does."""
    if extra := inspect.signature(data.DataLoader.__init__).parameters.keys() - _ARGUMENTS:
        return f"its DataLoader takes {', '.join(sorted(extra))}"
    for module, names in _NEEDED.items():
        for name in names:
            try:
                found = _module(module)
                for part in name.split("."):
                    found = getattr(found, part)
            except (AttributeError, ImportError):
                return f"it has no torch.utils.data.{module}.{name}"
    return None


def _module(name: str) -> Any:
    return importlib.import_module(f"torch.utils.data.{name}")


def iterator_maker() -> Callable[[Any], Any]:
    """What every DataLoader calls for a new iterator, unless its class has its own."""
    return data.DataLoader._get_iterator


def set_iterator_maker(maker: Callable[[Any], Any]) -> None:
    data.DataLoader._get_iterator = maker  # type: ignore[method-assign, assignment]


def index_sampler(loader: Any) -> Any:
    return loader._index_sampler


def become_worker(number: int, count: int, seed: int, dataset: Any) -> None:
    """Have `get_worker_info()` say so."""
    module = _module("_utils.worker")
    module._worker_info = module.WorkerInfo(
        id=number, num_workers=count, seed=seed, dataset=dataset
    )


def stop_being_a_worker() -> None:
    """It refers to the dataset, whose `__del__` should run."""
    _module("_utils.worker")._worker_info = None


def collate_map() -> dict[Any, Any]:
    """The one that `default_collate` follows."""
    functions: dict[Any, Any] = _module("_utils.collate").default_collate_fn_map
    return functions


def own_collate_function(kind: str) -> Any:
    """torch's own entry of that map, for "tensor", "numpy_array", "int" or "float"."""
    return getattr(_module("_utils.collate"), f"collate_{kind}_fn")


def pin_function() -> Callable[..., Any]:
    function: Callable[..., Any] = _module("_utils.pin_memory").pin_memory
    return function


def allocate_batches_with(allocate: Callable[[int], Any]) -> None:
    """What torch's, PyG's and MONAI's collation call in a worker for a storage in /dev/shm."""
    torchs_own = torch.UntypedStorage._new_shared

    def new_storage(size: int, *, device: Any = "cpu") -> Any:
        is_ours = torch.device(device).type == "cpu"
        return allocate(size) if is_ours else torchs_own(size, device=device)  # type: ignore[no-untyped-call]

    torch.UntypedStorage._new_shared = staticmethod(new_storage)  # type: ignore[method-assign]


def store_of(group: Any, prefix: str) -> Any:
    c10d: Any = torch.distributed.distributed_c10d
    return c10d.PrefixStore(prefix, c10d._get_process_group_store(group))


def is_profiling() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled)


def has_own_loading(module: torch.nn.Module) -> bool:
    return bool(module._load_state_dict_pre_hooks) or any(
        getattr(getattr(module, name), "__func__", None) is not getattr(torch.nn.Module, name)
        for name in ("load_state_dict", "_load_from_state_dict")
    )
