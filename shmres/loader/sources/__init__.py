"""The kinds of source that a loader reads, and what each can do."""

from typing import Any

from shmres.errors import InvalidArgumentError
from shmres.loader.sources.records import RecordFiles
from shmres.loader.sources.source import Dataset, Source, Stream
from shmres.reader import FixedLengthRecordReader

__all__ = ["Dataset", "RecordFiles", "Source", "Stream", "as_source"]


def as_source(source: Any) -> Source:
    if isinstance(source, FixedLengthRecordReader):
        return RecordFiles(source)
    if hasattr(source, "__getitem__"):
        return Dataset(source)
    if callable(source):
        return Stream(source, is_function=True)
    raise InvalidArgumentError(
        f"Loader: the source must be a map-style dataset, a FixedLengthRecordReader or a function "
        f"(worker, num_workers) -> iterable, not a {type(source).__name__}"
    )
