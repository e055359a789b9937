import warnings

import pytest

from test_contract.kinds import KINDS


@pytest.fixture(params=KINDS, ids=lambda kind: type(kind).__name__)
def kind(request):
    return request.param


@pytest.fixture(autouse=True)
def _marks_may_be_left_in_queues():
    warnings.filterwarnings("ignore", ".*nothing ever dequeued")
