"""What a kill may leave of each call on a record reader."""

from functools import partial
from pathlib import Path

from scenarios import PATIENCE, Case, scenario

import shmres


@scenario(("read",), ("reset",))
def reader(call):
    Path("records").write_bytes(b"abcd")
    reader = shmres.FixedLengthRecordReader("records", 1)
    reader.read()

    def observe():
        return reader.num_records_produced(), reader.read_up_to(
            9, timeout=PATIENCE
        ).values.tobytes()

    after = (2, b"cd") if call == "read" else (0, b"abcd")
    return Case(getattr(reader, call), observe, [(1, b"bcd"), after])


@scenario()
def reader_at_the_end_of_a_file():
    Path("records").write_bytes(b"ab")
    reader = shmres.FixedLengthRecordReader(["records"] * 2, 1)

    def observe():
        return reader.num_work_units_completed(), sum(map(len, reader.batches(9, timeout=PATIENCE)))

    return Case(partial(reader.read_up_to, 9), observe, [(0, 4), (1, 2)])
