"""Values that processes read as snapshots and replace atomically: arrays, or any object."""

from shmres.variable import kind as kind  # which defines the kinds
from shmres.variable.shared_object import SharedObject
from shmres.variable.variable import Variable
from shmres.variable.versioned import Snapshot

__all__ = ["SharedObject", "Snapshot", "Variable"]
