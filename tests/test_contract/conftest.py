import warnings

import pytest

from test_contract.kinds import KINDS


def each_of(kinds):
    @pytest.fixture(params=list(kinds), ids=lambda kind: type(kind).__name__)
    def fixture(request):
        return request.param

    return fixture


kind = each_of(KINDS)
kind_with_data = each_of(kind for kind in KINDS if kind.holds_data)
kind_with_attributes = each_of(kind for kind in KINDS if kind.disagreement)


@pytest.fixture(autouse=True)
def _marks_may_be_left_in_queues():
    warnings.filterwarnings("ignore", ".*nothing ever dequeued")
