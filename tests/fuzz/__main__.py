"""`python -m fuzz TARGET FOLDER [OPTIONS FOR LIBFUZZER]`, which `.ci/fuzz` runs.

It keeps its corpus in FOLDER/TARGET/, and writes a failing input to FOLDER/TARGET-*.
"""

import mmap
import os
import sys
import time
import uuid
from pathlib import Path

import atheris

OPTIONS = [
    *("-max_len=96", "-len_control=0"),  # More than a few changes are hardly ever accepted.
    *("-timeout=30", "-malloc_limit_mb=512", "-rss_limit_mb=3072"),
    *("-handle_xfsz=0", "-print_funcs=0", "-print_final_stats=1"),
]


def main(name, folder, *options):
    from fuzz.targets import prepared
    from shmres.store.segment_file import all_files

    corpus = Path(folder, name).resolve()
    corpus.mkdir(parents=True, exist_ok=True)
    counts = memoryview(mmap.mmap(-1, 16)).cast("Q")
    with prepared(name) as (run, seeds):

        def count(data):
            counts[run(data)] += 1

        for seed in seeds:
            (corpus / seed.hex()).write_bytes(seed)
        start = time.monotonic()
        if not os.fork():  # libFuzzer never returns, and someone has to clear up after a crash.
            atheris.Setup(
                [name, *OPTIONS, f"-artifact_prefix={corpus}-", *options, str(corpus)], count
            )
            atheris.Fuzz()
        _, status, usage = os.wait3(0)
        for file in all_files():
            file.unlink()
    took, busy = time.monotonic() - start, usage.ru_utime + usage.ru_stime
    print(
        f"{name}: {counts[True]:,} inputs accepted and {counts[False]:,} refused in "
        f"{took:.0f} s, of which {busy:.0f} s on a CPU"
    )
    if status:
        sys.exit(f"{name}: a finding; its input is in {corpus}-*")
    if min(counts) <= len(seeds):
        sys.exit(f"{name}: too few inputs were accepted, or too few refused")
    if len(os.listdir(corpus)) <= len(seeds):
        sys.exit(f"{name}: no input reached new code, so coverage is not being measured")


if __name__ == "__main__":
    os.environ["SHMRES_NAMESPACE"] = f"fuzz-{uuid.uuid4().hex}"
    with atheris.instrument_imports(include=["shmres"]):  # all along, since it imports at first use
        main(*sys.argv[1:])
