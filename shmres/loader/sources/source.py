"""Sources that are the user's own objects: map-style datasets, and streams."""

from typing import Any


def tell_epoch(part: Any, epoch: int | None) -> None:
    if epoch is not None and callable(getattr(part, "set_epoch", None)):
        part.set_epoch(epoch)


class Source:
    takes_keys = True
    """Whether the trainer says which samples make a batch. If not, each worker decides its own."""
    is_quick_in_any_order = False
    """If not, it is shuffled through a buffer."""
    has_records = False
    can_be_gathered = False

    def __init__(self, given: Any) -> None:
        self.given = given

    @property
    def length(self) -> int | None:
        try:
            return len(self.given)
        except (TypeError, NotImplementedError):  # Wrappers have a __len__ if their parts do not.
            return None

    @property
    def title(self) -> str:
        return getattr(self.given, "__name__", type(self.given).__name__)

    def can_be_indexed(self, *, in_any_order: bool) -> bool:
        return self.takes_keys

    def name(self, key: Any) -> str:
        """Of a sample, in a message."""
        return f"sample {key!r}"

    def identity(self) -> str:
        """What a saved state must agree with."""
        raise NotImplementedError

    def contents(self) -> str:
        """A digest of what it holds, as text; empty if that is not known."""
        return ""

    def check_contents(self, saved: str) -> None:
        pass


class Dataset(Source):
    """Anything with `__getitem__`, and a length unless a sampler gives the keys."""

    is_quick_in_any_order = True

    @property
    def title(self) -> str:
        return type(self.given).__name__

    def identity(self) -> str:
        return "a dataset" if self.length is None else f"a dataset of {self.length:,} samples"


class Stream(Source):
    """An iterable for each worker. Nothing is known of a sample until it comes."""

    takes_keys = False

    def __init__(self, given: Any, *, is_function: bool) -> None:
        """A function `(worker, num_workers)` gives the iterable."""
        super().__init__(given)
        self.is_function = is_function

    def name(self, key: Any) -> str:
        return f"sample {key} of its stream"

    def identity(self) -> str:
        return "an iterable"
