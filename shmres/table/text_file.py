"""A table's entries from the lines of a text file."""

import array
import itertools
import os
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from shmres.errors import InvalidArgumentError, NotFoundError
from shmres.store import arguments
from shmres.values.value_type import ValueType

WHOLE_LINE = -2
"""As a key or value index: the whole line, delimiters included."""
LINE_NUMBER = -1
"""As a key or value index: the number of the line, from `offset`."""

_INTEGER = re.compile(r"\s*[+-]?\d{1,400}\s*", re.ASCII)
_FLOAT = re.compile(
    r"\s*[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)\s*", re.ASCII | re.IGNORECASE
)
_UNDECODED = re.compile("[\udc80-\udcff]")


class TextFile:
    def __init__(
        self,
        label: str,
        path: str | os.PathLike[str],
        indexes: dict[str, int],
        vocab_size: int | None,
        delimiter: str,
        offset: int,
        skip_lines: int,
    ) -> None:
        self._label, self._path, self._delimiter = label, os.fspath(path), delimiter
        self._indexes = {
            name: arguments.integer(label, name, index, WHOLE_LINE, 2**31)
            for name, index in indexes.items()
        }
        self._offset = arguments.integer(label, "offset", offset, -(2**63))
        self._skip_lines = arguments.integer(label, "skip_lines", skip_lines)
        self._wanted = None
        if vocab_size is not None and vocab_size != -1:
            self._wanted = arguments.integer(label, "vocab_size", vocab_size)
        if not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter == "\n":
            raise InvalidArgumentError(
                f"{label}: delimiter must be one character other than a newline, not {delimiter!r}"
            )
        self._lines: list[str] = []
        self._numbers = array.array("q")  # of each entry's line, as an editor counts them

    def where(self, entry: int) -> str:
        return self._line(self._numbers[entry])

    def read(self, encoding: str) -> None:
        try:
            # Only "\n" ends a line: U+2028, U+0085 and "\r" are tokens in real vocabularies.
            with open(
                self._path, encoding=encoding, errors="surrogateescape", newline="\n"
            ) as file:
                self._keep_entries(itertools.islice(file, self._skip_lines, None))
        except FileNotFoundError:
            raise NotFoundError(f"{self._label}: file {self._path!r} does not exist") from None
        except (OSError, LookupError, UnicodeError) as error:
            raise self._refusal(f"file {self._path!r}", f"cannot be read: {error}") from None
        if not self._lines and self._wanted != 0:
            raise self._refusal(f"file {self._path!r}", "has no entries; was it saved completely?")
        if self._wanted is not None and len(self._lines) < self._wanted:
            raise self._refusal(
                f"file {self._path!r}",
                f"ends after {len(self._lines):,} entries, but vocab_size is {self._wanted:,}",
            )

    def _keep_entries(self, lines: Iterable[str]) -> None:
        numbered, first_blank = LINE_NUMBER in self._indexes.values(), 0
        for number, raw in enumerate(lines, self._skip_lines + 1):
            if len(self._lines) == self._wanted:
                return
            line = raw.removesuffix("\n").removesuffix("\r")
            if not line:
                first_blank = first_blank or number
                continue
            if first_blank and numbered:
                raise self._refusal(
                    self._line(first_blank),
                    "is blank, which leaves the numbers of the later lines in doubt; delete it",
                )
            if number == 1 and "\r" in line and not raw.endswith("\n"):
                raise self._refusal(
                    self._line(1),
                    "is the whole file, and holds carriage returns; end lines with LF",
                )
            self._lines.append(line)
            self._numbers.append(number)

    def column(self, argument: str, kind: ValueType) -> Any:
        """The keys or the values."""
        index, dtype = self._indexes[argument], kind.dtype
        if kind.shape or not (kind.is_blob or dtype.kind in "iuf"):
            raise kind.refusal(f"only text and single numbers can come from file {self._path!r}")
        if index == LINE_NUMBER:
            if dtype.kind not in "iu":
                raise kind.refusal(
                    f"{argument}=LINE_NUMBER gives integers from file {self._path!r}, not "
                    f"{kind.type_name}"
                )
            return self._integers(range(self._offset, self._offset + len(self._lines)), kind)
        fields = self._lines if index == WHOLE_LINE else self._fields(argument, index)
        if kind.type_name == "bytes":
            return [field.encode("utf-8", "surrogateescape") for field in fields]
        for entry, field in enumerate(fields):
            if not field.isascii() and _UNDECODED.search(field):
                raise self._refusal(
                    self.where(entry),
                    "has bytes that are not valid text; save the file as UTF-8, or give encoding=",
                )
        return fields if kind.is_blob else self._numbers_in(fields, kind)

    def _fields(self, argument: str, index: int) -> list[str]:
        fields = []
        for entry, line in enumerate(self._lines):
            columns = line.split(self._delimiter, index + 1)
            if len(columns) <= index:
                raise self._refusal(
                    self.where(entry),
                    f"has {len(columns)} columns when split at {self._delimiter!r}, too few for "
                    f"{argument}={index}: {line[:80]!r}; check delimiter= and skip_lines=",
                )
            fields.append(columns[index])
        return fields

    def _numbers_in(self, fields: list[str], kind: ValueType) -> Any:
        is_float = kind.dtype.kind == "f"
        pattern, wanted = (_FLOAT, "a number") if is_float else (_INTEGER, "an integer")
        for entry, field in enumerate(fields):
            if not pattern.fullmatch(field):
                hint = "; if it is a header, pass skip_lines=" if entry == 0 else ""
                raise self._refusal(self.where(entry), f"has {field[:80]!r}, not {wanted}{hint}")
        if not is_float:
            return self._integers([int(field) for field in fields], kind)
        with np.errstate(over="ignore"):  # Overflow gives infinity, as in TensorFlow.
            return np.fromiter(map(float, fields), np.float64).astype(kind.dtype)

    def _integers(self, numbers: Iterable[int], kind: ValueType) -> Any:
        try:
            return np.fromiter(numbers, kind.dtype)
        except OverflowError:
            limits = np.iinfo(kind.dtype)
            entry, number = next(
                pair for pair in enumerate(numbers) if not limits.min <= pair[1] <= limits.max
            )
            raise self._refusal(
                self.where(entry), f"gives {number}, which does not fit {kind.dtype}"
            ) from None

    def _line(self, number: int) -> str:
        return f"line {number} of {self._path!r}"

    def _refusal(self, place: str, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self._label}: {place} {problem}")
