"""The private names of torch that its file format and DistributedDataParallel make us use."""

from typing import Any

import torch

rebuild_tensor: Any = torch._utils._rebuild_tensor_v3
"""It takes an untyped storage, so it serves every dtype."""


def parts_of(storage: Any) -> tuple[torch.UntypedStorage, type, int]:
    """Its bytes, and the class and the length that a file gives it."""
    if isinstance(storage, torch.UntypedStorage):
        return storage, torch.UntypedStorage, storage.nbytes()
    untyped, cls = storage._untyped_storage, getattr(torch, storage._pickle_storage_type())
    return untyped, cls, untyped.nbytes() // storage._element_size()


def lets_ranks_drift(parallel: Any) -> bool:
    hooks = getattr(parallel, "_comm_hooks", ())
    return any("localSGD" in getattr(hook, "__name__", "") for hook, _ in hooks)


def uncompiled(value: Any) -> Any:
    return getattr(value, "_orig_mod", value) if isinstance(value, torch.nn.Module) else value
