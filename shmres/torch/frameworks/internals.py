"""The private names of Lightning and Accelerate, which tests/frameworks checks."""

from typing import Any


def loaders_of_fit(fit: Any) -> list[Any]:
    return list(fit._combined_loader.flattened) if fit._combined_loader is not None else []


def states_unused_by_fit(fit: Any) -> list[Any]:
    """Those of a checkpoint from an epoch's end, which Lightning does not load."""
    return list(fit._combined_loader_states_to_load)


def fit_reads_ahead(fit: Any) -> bool:
    """It does if there is no length, unless `training_step` is given the iterator itself."""
    fetcher = fit._data_fetcher
    return fit.max_batches == float("inf") and (fetcher is None or hasattr(fetcher, "batches"))


def start_fit_at_an_epoch(fit: Any) -> None:
    """As it does by itself unless `max_steps` is set, when it takes one batch for a whole epoch."""
    fit._restarting = fit.epoch_loop.restarting = False


def forget_loaders(accelerator: Any) -> None:
    accelerator._dataloaders = []


def mesh_of(accelerator: Any) -> Any:
    """The one by which it splits torch's loaders, if any."""
    return getattr(accelerator, "_prepare_device_mesh", lambda: None)()


def load_states_and_start_again(fit: Any) -> None:
    """As `setup_data` does, when it is first called after a checkpoint has been read."""
    fit._load_combined_loader_states()
    iter(fit._data_fetcher)
