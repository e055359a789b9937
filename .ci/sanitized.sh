# Sourced with a Python and any further packages. It makes a venv/ whose shmres is built with
# AddressSanitizer and UBSan, and preloads those for every later command. It needs gcc.
source "$(dirname "$0")/scratch.sh"

sanitizers="-fsanitize=address,undefined -fno-sanitize-recover=all"
# Only shmres is instrumented, so it is built apart from its dependencies.
install "$1" pip
CFLAGS="$sanitizers -fno-wrapv -O1 -g1" LDFLAGS=$sanitizers \
    venv/bin/python -m pip wheel --quiet --no-deps ./source
install "$1" "$(echo ./shmres-*.whl)[test]" "${@:2}"

# Python's own allocator would hide overruns, and it does not free everything at exit.
export LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)"
export PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1
venv/bin/python -c 'import shmres._core.queue.calls as core; assert b"__asan" in open(core.__file__, "rb").read()'
