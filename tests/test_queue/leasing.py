"""Ways to end a lease, for the tests."""

import pytest
from support import stuck


def fail(lease, error=KeyError):
    with pytest.raises(error), lease as value:
        raise error
    return value


def finish(lease):
    with lease as value:
        return value


def holding(take):
    """A child that stays inside the block of a lease."""

    def hold(stay):
        with take():
            stay()

    return stuck(hold)


def counts(queue):
    stats = queue.stats()
    return stats["size"], stats["leased"], stats["set_aside"]
