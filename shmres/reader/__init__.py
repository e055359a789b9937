"""Reading files of fixed-length records through one shared cursor."""

from shmres.reader import kind as kind  # which defines the kind
from shmres.reader.files import Files
from shmres.reader.reader import FixedLengthRecordReader, files_of
from shmres.reader.records import Records
from shmres.reader.scattered import Gatherer

__all__ = ["Files", "FixedLengthRecordReader", "Gatherer", "Records", "files_of"]
