"""Reading files of fixed-length records through one shared cursor."""

from shmres.reader.reader import FixedLengthRecordReader
from shmres.reader.records import Records

__all__ = ["FixedLengthRecordReader", "Records"]
