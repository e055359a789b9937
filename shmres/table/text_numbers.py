"""The numbers in a column of a text file."""

import decimal
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmres.values.convert import Array

_MOST_DIGITS = 400
_INTEGER = re.compile(rf"\s*[+-]?\d{{1,{_MOST_DIGITS}}}\s*", re.ASCII)
_FLOAT = re.compile(
    r"\s*[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)\s*", re.ASCII | re.IGNORECASE
)
_DECIMAL_COMMA = re.compile(r"\s*[+-]?[\d.]*\d,[\d,.]+\s*", re.ASCII)


class Misfit(Exception):
    """`problem` ends a sentence that starts with the entry's place in its file."""

    def __init__(self, entry: int, problem: str) -> None:
        self.entry, self.problem = entry, problem


def parse(fields: list[str], dtype: np.dtype[Any]) -> Array:
    if dtype.kind != "f":
        integers = [
            int(field) if _INTEGER.fullmatch(field) else _whole_number(entry, field)
            for entry, field in enumerate(fields)
        ]
        return as_array(integers, dtype)
    for entry, field in enumerate(fields):
        if not _FLOAT.fullmatch(field):
            raise _is_not("a number", entry, field)
    with np.errstate(over="ignore"):  # Overflow gives infinity, as in TensorFlow.
        return np.fromiter(map(float, fields), np.float64).astype(dtype)


def as_array(integers: Sequence[int], dtype: np.dtype[Any]) -> Array:
    try:
        return np.fromiter(integers, dtype)
    except OverflowError:
        limits = np.iinfo(dtype)
        entry, number = next(
            pair for pair in enumerate(integers) if not limits.min <= pair[1] <= limits.max
        )
        raise Misfit(entry, f"gives {number}, which does not fit {dtype}") from None


def _whole_number(entry: int, field: str) -> int:
    """An integer written as a float. A float would round it, so it is read as a decimal."""
    exact = decimal.Context(_MOST_DIGITS, Emax=_MOST_DIGITS, traps=[], flags=[])
    number = exact.create_decimal(field.strip() if _FLOAT.fullmatch(field) else "nan")
    is_exact = number.is_finite() and not exact.flags[decimal.Inexact]
    if not is_exact or number != exact.to_integral_value(number):
        raise _is_not("an integer", entry, field)
    _, digits, exponent = number.as_tuple()
    if len(digits) > 1 and int(exponent) > 0:  # as a spreadsheet shortens a long id
        raise Misfit(
            entry, f"has {field[:80]!r}, which may have been rounded; save it with all its digits"
        )
    return int(number)


def _is_not(wanted: str, entry: int, field: str) -> Misfit:
    hint = ""
    if _DECIMAL_COMMA.fullmatch(field[:80]):
        hint = "; write numbers without commas, with a point before any decimals"
    elif entry == 0 and not _FLOAT.fullmatch(field):
        hint = "; if it is a header, pass skip_lines="
    return Misfit(entry, f"has {field[:80]!r}, not {wanted}{hint}")
