"""A module's weights, through a Variable."""

import warnings

import torch

from shmres.loader.channel import to_tensor
from shmres.variable import Variable


def publish_module(
    module: torch.nn.Module, variable: Variable, *, timeout: float | None = None
) -> int:
    """Make the module's `state_dict` the variable's next version, and return that."""
    return variable.assign(module.state_dict(), timeout=timeout)


def load_module(
    module: torch.nn.Module,
    variable: Variable,
    *,
    newer_than: int = 0,
    timeout: float | None = None,
) -> int:
    """Copy the latest version into the module and return it, waiting for one above `newer_than`."""
    value, version = variable.wait_newer(newer_than, timeout=timeout)
    with warnings.catch_warnings():  # The tensors are only read.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        state = {key: to_tensor(array) for key, array in value.items()}
    module.load_state_dict(state)
    return version
