"""Checks of arguments that several resources take."""

import inspect
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any

from shmres.errors import InvalidArgumentError

Shape = tuple[int | None, ...]
"""A dimension of None varies."""

MAX_RANK = 63  # numpy's limit, less the axis of a batch
MAX_BYTES = 2**48  # of a value or a resource; so far below 2**63 that no sum of sizes overflows


def integer(label: str, name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidArgumentError(f"{name} must be an integer, not {value!r} [{label}]") from None
    if not least <= number <= most:
        bound = f"at least {least:,}" if number < least else f"at most {most:,}"
        raise InvalidArgumentError(f"{name} must be {bound}, not {number:,} [{label}]")
    return number


def time_limit(label: str, name: str, value: Any) -> float | None:
    if value is None:
        return None
    if not (isinstance(value, numbers.Real) and float(value) > 0) or value is True:
        raise InvalidArgumentError(
            f"{name} must be None or a number of seconds above 0, not {value!r} [{label}]"
        )
    return float(value)


def boolean(label: str, name: str, value: Any) -> bool:
    if type(value).__name__ != "bool":  # Python's, or numpy's
        raise InvalidArgumentError(f"{name} must be True or False, not {value!r} [{label}]")
    return bool(value)


def shape(label: str, value: Any) -> Shape:
    """A declared shape, with None for each dimension that was given as None or -1."""
    sizes = value if hasattr(value, "__len__") else [value]
    if len(sizes) > MAX_RANK:
        raise InvalidArgumentError(
            f"rank {len(sizes):,} is above the limit of {MAX_RANK} [{label}]"
        )
    checked = [
        -1 if size is None else integer(label, "each dimension", size, -1, MAX_BYTES)
        for size in sizes
    ]
    return tuple(None if size == -1 else size for size in checked)


def call_with(declare: Callable[..., dict[str, Any]], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Give a function that checks a constructor's arguments the saved ones of the same names."""
    return declare(**{name: saved[name] for name in inspect.signature(declare).parameters})


def check_counts(*numbers: Any, bits: int = 64) -> None:
    """For stored numbers, which are damaged if they are anything else."""
    if not all(type(number) is int and 0 <= number < 2**bits for number in numbers):
        raise ValueError(f"{numbers} are not all counts")


def fits(actual: tuple[int, ...], declared: Shape | None) -> bool:
    if declared is None or actual == declared:
        return True
    return len(actual) == len(declared) and all(
        wanted in (None, size) for size, wanted in zip(actual, declared, strict=True)
    )
