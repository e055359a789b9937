"""HashTable: filled once, then read without locks."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import farmhash
import numpy as np

from shmres.errors import FailedPreconditionError, InvalidArgumentError
from shmres.store.copying import Frozen
from shmres.store.resource import IfExists
from shmres.table.base import Table
from shmres.table.text_file import LINE_NUMBER, WHOLE_LINE, TextFile
from shmres.values.mappings import ABSENT
from shmres.wording import counted


class HashTable(Table, Frozen, Mapping[Any, Any]):
    """A table that is initialized once, atomically, and then read without any lock.

    >>> vocabulary = shmres.HashTable(str, "int64", default_value=-1)
    >>> vocabulary.initialize({"the": 0, "fox": 1})
    >>> vocabulary.lookup(["the", "quick", "fox"]).tolist()
    [0, -1, 1]

    Calls for batches take keys as a scalar, nested lists or an array, and give results in that
    shape. It is also a `Mapping`, whose calls take one key and give Python objects.

    - `key_dtype`: an integer dtype, `str` or `bytes`.
    - `value_dtype`, `value_shape`: a numpy dtype and a fixed shape, or `str`, `bytes` or `object`.
    - `default_value`: for absent keys. None makes them a `KeyError`.
    - `num_oov_buckets`: instead, give an absent key the id that TensorFlow would,
      `size() + Fingerprint64(key) % num_oov_buckets`.
    - `name`: the shared name, if `use_node_name_sharing` and there is no `shared_name`.

    `Resource` explains the other keywords.
    """

    _mutable = False

    def __init__(
        self,
        key_dtype: Any,
        value_dtype: Any,
        default_value: Any = None,
        *,
        value_shape: Any = (),
        num_oov_buckets: int = 0,
        name: str | None = None,
        use_node_name_sharing: bool = False,
        container: str = "",
        shared_name: str = "",
        persist: bool = False,
        if_exists: IfExists = "attach",
        timeout: float | None = None,
    ) -> None:
        shared_name = self._table_name(shared_name, name, use_node_name_sharing)
        identity = self._identify(container, shared_name)
        attributes = self._declare(key_dtype, value_dtype, default_value, value_shape)
        attributes |= self._declare_buckets(num_oov_buckets)
        self._open(identity, attributes, persist, if_exists, timeout)

    def initialize(self, keys: Any, values: Any = ABSENT, *, timeout: float | None = None) -> None:
        """Fill the table from keys and values, or from a mapping.

        If this fails, or the process is killed, it stays uninitialized.

        Doing it again with the same data does nothing; other data is `FailedPreconditionError`,
        as is a key with two different values.
        """
        if values is ABSENT:
            if not hasattr(keys, "keys"):
                raise InvalidArgumentError(
                    "initialize needs keys and values, or a mapping, not only this "
                    f"{type(keys).__name__} [{self._label}]"
                )
            keys, values = self._columns(keys)
        with self._core.election(timeout):
            self._fill(keys, values)

    def initialize_once(
        self,
        build: Callable[[], tuple[Any, Any] | Mapping[Any, Any]],
        *,
        timeout: float | None = None,
    ) -> None:
        """Have one caller fill the table from `build()`, while the rest wait.

        `build` returns `(keys, values)` or a mapping. If it raises, or its process dies, another
        caller takes over.
        """
        with self._core.election(timeout) as is_builder:
            if is_builder:
                built = build()
                self._fill(*(self._columns(built) if isinstance(built, Mapping) else built))

    def initialize_from_text_file(
        self,
        path: str | os.PathLike[str],
        key_index: int = WHOLE_LINE,
        value_index: int = LINE_NUMBER,
        *,
        vocab_size: int | None = None,
        delimiter: str | None = None,
        maxsplit: int | None = None,
        offset: int = 0,
        skip_lines: int = 0,
        encoding: str = "utf-8-sig",
        quoting: bool | int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Like `initialize`, with one entry for each line of a file.

        Each index is a column's number, `WHOLE_LINE` or `LINE_NUMBER`. Line numbers start at
        `offset`, after the first `skip_lines`. `vocab_size` takes only that many entries.
        Without a `delimiter`, columns are split at tabs. After `maxsplit` splits, the rest of a row
        is its last column.

        Columns of a file named `*.csv` are read by the `csv` module, and elsewhere a quote is part
        of its token. `quoting` overrides that: True, False, or one of `csv`'s constants.
        """
        indexes = {"key_index": key_index, "value_index": value_index}
        file = TextFile(
            self._label, path, indexes, vocab_size, delimiter, maxsplit, offset, skip_lines, quoting
        )
        with self._core.election(timeout):
            file.read(encoding)
            keys = file.column("key_index", self._keys)
            self._fill(keys, file.column("value_index", self._values), file.where)

    def is_initialized(self) -> bool:
        """Whether some process has filled the table. It never waits."""
        return self._core.is_initialized()

    def wait_initialized(self, *, timeout: float | None = None) -> None:
        """Wait until some process has initialized the table."""
        self._core.wait_initialized(timeout)

    def _is_complete(self) -> bool:
        return self.is_initialized()

    def _fill(
        self, keys: Any, values: Any, where: Callable[[int], str] = "position {:,}".format
    ) -> None:
        flat, shape = self._keys.flatten(keys)
        key_batch = self._keys.pack(flat, to_store=True)
        value_batch = self._values.pack(self._values.for_keys(keys, values, shape))
        if self.is_initialized():
            if not self._core.holds_exactly(key_batch, value_batch):
                raise FailedPreconditionError(
                    f"{self._label} is already initialized with other data "
                    f"({counted(self.size(), 'entry', 'entries')}); use another name, or create it "
                    f'with if_exists="replace"'
                )
            return
        if self._buckets and len(key_batch) + self._buckets - 1 > np.iinfo(self._values.dtype).max:
            raise self._values.refusal(
                f"{self._values.dtype} cannot number {len(key_batch):,} entries and "
                f"{self._buckets:,} buckets; use a wider value_dtype"
            )
        if (repeat := self._core.build(key_batch, value_batch)) is not None:
            if self._keys.is_text:
                key, flat = flat[repeat], [self._keys.encode(key) for key in flat[: repeat + 1]]
            else:
                flat = flat[: repeat + 1].tolist()
                key = flat[repeat]
            first = flat.index(flat[repeat])
            raise FailedPreconditionError(
                f"the key {key!r} has one value at {where(first)} and another at "
                f"{where(repeat)}; remove one of them [{self._label}]"
            )

    def _values_of_absent(self, keys: list[Any]) -> list[int]:
        if not self._buckets:
            return super()._values_of_absent(keys)
        texts = map(self._keys.encode, keys) if self._keys.is_text else (b"%d" % k for k in keys)
        entries = self.size()
        return [entries + farmhash.fingerprint64(text) % self._buckets for text in texts]
