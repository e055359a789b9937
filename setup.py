"""Compiles the core. Everything else about the package is in pyproject.toml."""

import os
import sys
from pathlib import Path

if sys.platform != "linux":
    sys.exit("shmres runs only on Linux, so install it there, in a Linux container or under WSL 2.")

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

CORE = Path("shmres/_core")

extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=[str(CORE), numpy.get_include()],
        depends=[str(header) for header in CORE.glob("*/*.h")],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"), ("_GNU_SOURCE", "1")],
        # CFLAGS again, so that they have the last word.
        extra_compile_args=["-O3", "-g0", *os.environ.get("CFLAGS", "").split()],
    )
    for source in sorted(CORE.glob("*/*.pyx"))
]

DIRECTIVES = {
    "language_level": 3,
    "infer_types": True,
    # Code under a lock must never need the GIL, as these checks would to raise.
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "auto_pickle": False,
    # The GIL guards each process's own state, so importing the core turns it on.
    "freethreading_compatible": False,
}

if __name__ == "__main__":  # Cython's workers may import this file.
    if sys.argv[1:2] not in (["egg_info"], ["dist_info"], ["sdist"]):  # These need no C.
        extensions = cythonize(
            extensions, build_dir="build", nthreads=os.cpu_count(), compiler_directives=DIRECTIVES
        )
    setup(ext_modules=extensions, options={"build_ext": {"parallel": os.cpu_count()}})
