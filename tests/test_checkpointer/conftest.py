import pytest
from support import until

from test_checkpointer.watching import writers_of


@pytest.fixture
def folder(tmp_path, container):
    yield tmp_path / "run"
    until(lambda: not writers_of(tmp_path))
