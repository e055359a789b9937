"""Calling a user's `transform`."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def transformed(transform: Callable[[Any], T], sample: Any) -> T:
    """An error gets a note, since the transform may have been written for one part."""
    try:
        return transform(sample)
    except Exception as error:
        if isinstance(sample, tuple | list | dict):
            error.add_note(
                f"transform gets the whole sample, here a {type(sample).__name__} of "
                f"{len(sample)}, and must return the whole; to change only an image, write "
                f"`return augment(sample[0]), sample[1]`."
            )
        raise
