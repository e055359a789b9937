"""An array, or a dict of arrays, that processes read as snapshots and update atomically."""

from shmres.variable import kind as kind  # which defines the kind
from shmres.variable.dense import Snapshot
from shmres.variable.variable import Variable

__all__ = ["Snapshot", "Variable"]
