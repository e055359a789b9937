"""Where a DataLoader lets a framework's ways have their say."""

from typing import Any

from shmres.torch.frameworks import accelerate, lightning
from shmres.torch.frameworks.every_rank import this_ranks
from shmres.torch.iterator import LoaderIterator


class Hosted:
    """A base of DataLoader, which comes ahead of torch's class."""

    _is_accelerate_prepared = accelerate.PreparedWhenAsked()
    pin_memory_device: Any = accelerate.GuardedFromCopying()

    def __iter__(self) -> Any:
        lightning.before_iter(self)
        return super().__iter__()  # type: ignore[misc]


def iterator_class(loader: Any) -> type[LoaderIterator]:
    return lightning.RememberingIterator if lightning.fit_training_on(loader) else LoaderIterator


def state_of(loader: Any) -> dict[str, Any]:
    if fit := lightning.fit_training_on(loader, "on_save_checkpoint"):
        return lightning.state_in_fit(loader, fit)
    state: dict[str, Any] = loader._shmres_state_at(None)
    return state


def load(loader: Any, state: dict[str, Any]) -> None:
    state = this_ranks(state)
    loader._shmres_engine.load_state_dict(loader._shmres_agreed_plan(), state)
    lightning.note_loading(loader, state)
