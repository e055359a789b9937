"""What does the shared cursor cost, against reading the same warm file with no sharing at all?"""

import os
import tempfile
from functools import partial

from harness import Comparison, Suite, main, rate

import shmres

BATCH, RECORDS = 256, 60_000


def throughput(contender, record_bytes, records=RECORDS):
    with tempfile.NamedTemporaryFile() as file:
        file.writelines([os.urandom(RECORDS * record_bytes)] * (records // RECORDS))
        file.flush()
        os.fsync(file.fileno())  # or writing it back would compete
        return rate(contender(file.name, record_bytes))


def shared_reader(path, record_bytes):
    reader = shmres.FixedLengthRecordReader(path, record_bytes)

    def read_all():
        reader.reset()
        return sum(len(records.values) for records in reader.batches(BATCH))

    return read_all


def readinto_loop(path, record_bytes):
    """Into one buffer, over and over, where the reader gives a new array each time."""
    buffer = bytearray(BATCH * record_bytes)

    def read_all():
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
        return RECORDS

    return read_all


SUITE = Suite(
    "reader",
    [
        Comparison(
            f"Reader, {size:,} B records, batches of {BATCH}",
            partial(throughput, shared_reader, size),
            {"a readinto loop": [partial(throughput, readinto_loop, size)]},
            tenfold=partial(throughput, shared_reader, size, 10 * RECORDS),
        )
        for size in (3073, 784)
    ],
    [],
)

if __name__ == "__main__":
    main(SUITE)
