"""Hash tables of which all processes share one copy."""

from shmres.table import kind as kind  # which defines the kinds
from shmres.table.mutable import MutableHashTable
from shmres.table.static import HashTable
from shmres.table.text_file import LINE_NUMBER, WHOLE_LINE

__all__ = ["LINE_NUMBER", "WHOLE_LINE", "HashTable", "MutableHashTable"]
