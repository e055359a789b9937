"""What makes one worker's batches from each kind of source, and knows how to get to a place."""

from shmres._core.loader.samples import Stopwatch
from shmres.loader.fetchers.dataset import DatasetFetcher
from shmres.loader.fetchers.fetcher import END, Fetcher, Start
from shmres.loader.fetchers.records import RecordFetcher
from shmres.loader.fetchers.stream import StreamFetcher
from shmres.loader.plan import Plan
from shmres.loader.sources import Dataset, RecordFiles, Source, Stream

__all__ = ["END", "Fetcher", "Start", "fetcher_for"]

_FETCHERS: dict[type[Source], type[Fetcher]] = {
    Dataset: DatasetFetcher,
    RecordFiles: RecordFetcher,
    Stream: StreamFetcher,
}


def fetcher_for(plan: Plan, slot: int, stopwatch: Stopwatch) -> Fetcher:
    return _FETCHERS[type(plan.source)](plan, slot, stopwatch)
