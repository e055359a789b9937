import pickle

import pytest

import shmres


@pytest.mark.parametrize("name", shmres.errors.__all__)
def test_errors_pickle(name):
    error = getattr(shmres, name)("text")
    error.enqueued = 3
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.enqueued) == (type(error), "text", 3)
    assert isinstance(copy, shmres.ShmresError)
