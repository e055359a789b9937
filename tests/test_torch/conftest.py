import weakref

import pytest


@pytest.fixture(autouse=True)
def _torch_pipes_outlive_their_iterators(container, monkeypatch):
    """A worker's error leaves torch's own iterator in a cycle, whose parts die in any order.

    If its pipes went first, it would close their descriptors again, in the midst of another test.
    """
    base = pytest.importorskip("torch").utils.data.dataloader._BaseDataLoaderIter
    reset, pipes = base._reset, []
    iterators = weakref.WeakSet()

    def reset_and_keep(iterator, *args, **kwargs):
        if hasattr(iterator, "_index_queues"):
            iterators.add(iterator)
            pipes.append((iterator._index_queues, iterator._worker_result_queue))
        reset(iterator, *args, **kwargs)

    monkeypatch.setattr(base, "_reset", reset_and_keep)
    yield
    for iterator in list(iterators):
        iterator._shutdown_workers()
