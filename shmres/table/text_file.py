"""A table's entries from the lines of a text file."""

import array
import csv
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shmres.errors import InvalidArgumentError, NotFoundError
from shmres.store import arguments
from shmres.table import text_numbers
from shmres.values.value_type import ValueType
from shmres.wording import counted

WHOLE_LINE = -2
"""As a key or value index: the whole line, delimiters included."""
LINE_NUMBER = -1
"""As a key or value index: the number of the line, from `offset`."""

_UNDECODED = re.compile("[\udc80-\udcff]")

_Row = tuple[int, str, list[str] | None]
"""The number of its first line, its text with the line's end, and its columns if quotes count."""


class TextFile:
    def __init__(
        self,
        label: str,
        path: str | os.PathLike[str],
        indexes: dict[str, int],
        vocab_size: int | None,
        delimiter: str | None,
        maxsplit: int | None,
        offset: int,
        skip_lines: int,
        quoting: bool | int | None,
    ) -> None:
        self._is_delimiter_given = delimiter is not None
        delimiter = "\t" if delimiter is None else delimiter
        self._label, self._path, self._delimiter = label, os.fspath(path), delimiter
        self._indexes = {
            name: arguments.integer(label, name, index, WHOLE_LINE, 2**31)
            for name, index in indexes.items()
        }
        self._offset = arguments.integer(label, "offset", offset, -(2**63))
        self._skip_lines = arguments.integer(label, "skip_lines", skip_lines)
        self._maxsplit = None
        if maxsplit is not None:
            self._maxsplit = arguments.integer(label, "maxsplit", maxsplit, -1)
        self._wanted = None
        if vocab_size is not None and vocab_size != -1:
            self._wanted = arguments.integer(label, "vocab_size", vocab_size)
        if not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter == "\n":
            raise InvalidArgumentError(
                f"delimiter must be one character other than a newline, not {delimiter!r} [{label}]"
            )
        self._has_columns = max(self._indexes.values()) >= 0
        self._is_named_csv = os.fsdecode(self._path).lower().endswith(".csv")
        self._may_be_plain = quoting is None and delimiter == "\t"
        self._is_quoted = self._heeds_quotes(quoting) and self._has_columns
        if self._is_quoted and delimiter in '"\r':
            raise InvalidArgumentError(f"delimiter {delimiter!r} needs quoting=False [{label}]")
        self._lines: list[str] = []
        self._quoted: list[list[str]] = []  # the columns of each entry, if quotes count
        self._numbers = array.array("q")  # of each entry's line, as an editor counts them

    def where(self, entry: int) -> str:
        return self._line(self._numbers[entry])

    def read(self, encoding: str) -> None:
        self._read_entries(encoding)
        for entry, line in enumerate(self._lines[:2]):
            if "\0" in line and len(line) > 1:  # as in UTF-16, which may pass for valid
                raise self._undecoded(entry)
        if self._is_named_csv and self._has_columns and not self._is_delimiter_given:
            self._check_that_tabs_suit()
        if self._has_columns and self._maxsplit is None and self._delimiter != "\t":
            self._check_that_no_column_is_cut()

    def _read_entries(self, encoding: str) -> None:
        # Outside CSV only "\n" ends a line: U+2028, U+0085 and "\r" are tokens in vocabularies.
        newline, rows = ("", self._quoted_rows) if self._is_quoted else ("\n", self._plain_rows)
        try:
            with open(
                self._path, encoding=encoding, errors="surrogateescape", newline=newline
            ) as file:
                if self._wanted != 0:
                    self._keep_entries(rows(itertools.islice(file, self._skip_lines, None)))
        except FileNotFoundError:
            raise NotFoundError(f"file {self._path!r} does not exist [{self._label}]") from None
        except (OSError, LookupError, UnicodeError) as error:
            raise self._refusal(f"file {self._path!r}", f"cannot be read: {error}") from None
        if not self._lines and self._wanted != 0:
            raise self._refusal(f"file {self._path!r}", "has no entries; was it saved completely?")
        if self._wanted is not None and len(self._lines) < self._wanted:
            raise self._refusal(
                f"file {self._path!r}",
                f"ends after {counted(len(self._lines), 'entry', 'entries')}, "
                f"but vocab_size is {self._wanted:,}",
            )

    def _check_that_no_column_is_cut(self) -> None:
        """Rows that differ in length suggest a last column with the delimiter in it."""
        counts = [
            len(list(itertools.dropwhile(_is_blank, reversed(row)))) for row in self._rows(-1)
        ]
        if not counts or (fewest := min(counts)) == max(counts):
            return
        last = max(self._indexes.values())
        if fewest == last + 1 or (self._delimiter == " " and fewest > last):
            entry = next(entry for entry, count in enumerate(counts) if count > fewest)
            raise self._refusal(
                self.where(entry),
                f"has {counts[entry]} columns when split at {self._delimiter!r}, but "
                f"{self.where(counts.index(fewest))} has {fewest}; pass maxsplit={fewest - 1} if "
                f"the last column may hold that, or maxsplit=-1 to ignore extra columns",
            )

    def _rows(self, maxsplit: int) -> Iterable[list[str]]:
        if not self._is_quoted:
            return (line.split(self._delimiter, maxsplit) for line in self._lines)
        return (
            [*row[:maxsplit], self._delimiter.join(row[maxsplit:])]
            if 0 <= maxsplit < len(row)
            else row
            for row in self._quoted
        )

    def _check_that_tabs_suit(self) -> None:
        """A vocabulary has commas in some of its tokens, but a CSV has them in every row."""
        if not self._lines or any("\t" in line for line in self._lines):
            return
        if self._is_quoted and any(line.startswith('"') for line in self._lines):
            return  # It parsed, so that row is one quoted column.
        for separator in ",;":
            if all(separator in line for line in self._lines):
                raise self._refusal(
                    f"file {self._path!r}",
                    f"has {separator!r} in every row and no tab, but columns are split at tabs "
                    f"by default; pass delimiter={separator!r}, or '\\t' to keep each row whole",
                )

    def _heeds_quotes(self, quoting: bool | int | None) -> bool:
        if quoting is None:
            return self._is_named_csv
        if isinstance(quoting, bool | np.bool_):  # First, since False equals csv.QUOTE_MINIMAL.
            return bool(quoting)
        if quoting not in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC, csv.QUOTE_NONE):
            raise InvalidArgumentError(
                "quoting must be True, False, None or a constant such as "
                f"csv.QUOTE_NONE, not {quoting!r} [{self._label}]"
            )
        return quoting != csv.QUOTE_NONE

    def _plain_rows(self, lines: Iterable[str]) -> Iterator[_Row]:
        return zip(itertools.count(self._skip_lines + 1), lines, itertools.repeat(None))

    def _quoted_rows(self, lines: Iterable[str]) -> Iterator[_Row]:
        parsed, kept = itertools.tee(lines)
        reader, lines_done = csv.reader(parsed, delimiter=self._delimiter, strict=True), 0
        try:
            for columns in reader:
                text = "".join(itertools.islice(kept, reader.line_num - lines_done))
                joins_lines = self._may_be_plain and reader.line_num > lines_done + 1
                if joins_lines and all("\t" in line for line in text.rstrip("\n").split("\n")):
                    raise csv.Error("its quotes would join rows")
                yield self._skip_lines + lines_done + 1, text, columns
                lines_done = reader.line_num
        except csv.Error as error:
            raise self._refusal(
                self._line(self._skip_lines + lines_done + 1),
                f"is not CSV with delimiter={self._delimiter!r} ({error}); check delimiter= and "
                f"encoding=, or pass quoting=False to keep the quotes in their tokens",
            ) from None

    def _keep_entries(self, rows: Iterable[_Row]) -> None:
        numbered, first_blank = LINE_NUMBER in self._indexes.values(), 0
        filler = self._delimiter + " \t" if self._has_columns else ""
        for number, raw, columns in rows:
            line = raw.removesuffix("\n").removesuffix("\r")
            if not line.strip(filler) or (columns and not any(columns)):
                first_blank = first_blank or number
                continue
            if first_blank and numbered:
                raise self._refusal(
                    self._line(first_blank),
                    "is blank, which leaves the numbers of the later lines in doubt; delete it",
                )
            if number == 1 and columns is None and "\r" in line and not raw.endswith("\n"):
                raise self._refusal(
                    self._line(1),
                    "is the whole file, and holds carriage returns; end lines with LF",
                )
            self._lines.append(line)
            self._numbers.append(number)
            if columns:
                self._quoted.append(columns)
            if len(self._lines) == self._wanted:
                return

    def column(self, argument: str, kind: ValueType) -> Any:
        """The keys or the values."""
        try:
            return self._column(argument, kind)
        except text_numbers.Misfit as misfit:
            raise self._refusal(self.where(misfit.entry), misfit.problem) from None

    def _column(self, argument: str, kind: ValueType) -> Any:
        index, dtype = self._indexes[argument], kind.dtype
        if kind.shape or not (kind.is_blob or dtype.kind in "iuf"):
            raise kind.refusal(f"only text and single numbers can come from file {self._path!r}")
        if index == LINE_NUMBER:
            if dtype.kind not in "iu":
                raise kind.refusal(
                    f"{argument}=LINE_NUMBER gives integers from file {self._path!r}, not "
                    f"{kind.type_name}"
                )
            numbers = range(self._offset, self._offset + len(self._lines))
            return text_numbers.as_array(numbers, dtype)
        fields = self._lines if index == WHOLE_LINE else self._fields(argument, index)
        if kind.type_name == "bytes":
            return [field.encode("utf-8", "surrogateescape") for field in fields]
        for entry, field in enumerate(fields):
            if not field.isascii() and _UNDECODED.search(field):
                raise self._undecoded(entry)
        return fields if kind.is_blob else text_numbers.parse(fields, dtype)

    def _fields(self, argument: str, index: int) -> list[str]:
        fields = []
        maxsplit = index + 1 if self._maxsplit in (None, -1) else self._maxsplit
        for entry, columns in enumerate(self._rows(maxsplit)):
            if len(columns) <= index:
                raise self._refusal(
                    self.where(entry),
                    f"has {counted(len(columns), 'column')} when split at {self._delimiter!r}, "
                    f"too few for {argument}={index}: {self._lines[entry][:80]!r}; check "
                    f"delimiter= and skip_lines=",
                )
            if self._delimiter == " " and not columns[index] and not self._is_quoted:
                raise self._refusal(
                    self.where(entry),
                    f"has nothing for {argument}={index}, as two spaces stand together or one ends "
                    f"the row; leave one space between columns",
                )
            fields.append(columns[index])
        return fields

    def _undecoded(self, entry: int) -> InvalidArgumentError:
        return self._refusal(
            self.where(entry),
            "has bytes that are not valid text; save the file as UTF-8, or give encoding=, such as "
            '"utf-16" or "cp1252"',
        )

    def _line(self, number: int) -> str:
        return f"line {number} of {self._path!r}"

    def _refusal(self, place: str, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{place} {problem} [{self._label}]")


def _is_blank(column: str) -> bool:
    return not column.strip()
