"""The kinds of source that a loader reads, each with the fetcher that makes its batches."""

from shmres.loader.sources.dataset import Dataset
from shmres.loader.sources.records import RecordFiles
from shmres.loader.sources.stream import Stream

Source = Dataset | RecordFiles | Stream

__all__ = ["Dataset", "RecordFiles", "Source", "Stream"]
