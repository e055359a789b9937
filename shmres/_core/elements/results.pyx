"""Arrays for results, whose memory is used again once their owner has dropped them.

malloc tends to hand large blocks back to the kernel, and faulting them in anew for each batch costs
ten times the copy. These are ordinary arrays that own their data, from an allocator that keeps the
last few large blocks.
"""

from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport Py_INCREF
from libc.stdlib cimport free
from libc.string cimport memcpy, memmove, memset, strcpy
from posix.mman cimport MADV_HUGEPAGE, madvise
from posix.stdlib cimport posix_memalign

from shmres._core.base.system cimport HUGE_PAGE, bit_length, round_up

from shmres.errors import OutOfMemoryError


cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void* (*malloc)(void*, size_t) noexcept
        void* (*calloc)(void*, size_t, size_t) noexcept
        void* (*realloc)(void*, void*, size_t) noexcept
        void (*free)(void*, void*, size_t) noexcept
    ctypedef struct PyDataMem_Handler:
        char[127] name
        unsigned char version
        PyDataMemAllocator allocator
    object PyDataMem_SetHandler(object handler)
    object PyArray_NewFromDescr(type subtype, cnp.dtype dtype, int rank, cnp.npy_intp* dims,
                                void* strides, void* data, int flags, void* owner)

cnp.import_array()

cdef enum:
    LARGE = 64 << 10
    PREFIX = 64             # holds a block's capacity, and keeps its data on a cache line
    KEPT_BLOCKS = 8
    KEPT_BYTES = 256 << 20

# Oldest first. numpy makes and frees arrays with the GIL held, which guards these.
cdef char* kept[KEPT_BLOCKS]
cdef int kept_count = 0
cdef size_t kept_bytes = 0


cdef inline size_t capacity(void* data) noexcept:
    return (<size_t*>(<char*>data - PREFIX))[0]


cdef char* take_kept(int index) noexcept:
    global kept_count, kept_bytes
    cdef char* data = kept[index]
    kept_count, kept_bytes = kept_count - 1, kept_bytes - capacity(data)
    memmove(&kept[index], &kept[index + 1], (kept_count - index) * sizeof(char*))
    return data


cdef void* allocate(void* context, size_t size) noexcept:
    cdef int index
    for index in range(kept_count - 1, -1, -1):
        if size <= capacity(kept[index]) <= size + size // 2:
            return take_kept(index)
    size = round_up(size, <size_t>1 << max(bit_length(size) - 5, 0))    # so that near sizes match
    cdef void* block
    cdef bint huge = size >= 2 * HUGE_PAGE
    if posix_memalign(&block, HUGE_PAGE if huge else PREFIX, PREFIX + size) != 0:
        return NULL
    if huge:
        madvise(block, PREFIX + size, MADV_HUGEPAGE)
    (<size_t*>block)[0] = size
    return <char*>block + PREFIX


cdef void release(void* context, void* data, size_t size) noexcept:
    global kept_count, kept_bytes
    if data == NULL:
        return
    if capacity(data) > KEPT_BYTES:
        free(<char*>data - PREFIX)
        return
    while kept_count == KEPT_BLOCKS or kept_bytes + capacity(data) > KEPT_BYTES:
        free(take_kept(0) - PREFIX)
    kept[kept_count] = <char*>data
    kept_count, kept_bytes = kept_count + 1, kept_bytes + capacity(data)


cdef void* allocate_zeroed(void* context, size_t count, size_t size) noexcept:
    cdef void* data = allocate(context, count * size)
    return data if data == NULL else memset(data, 0, count * size)


cdef void* resize(void* context, void* data, size_t size) noexcept:
    cdef void* moved = allocate(context, size)
    if moved != NULL and data != NULL:
        memcpy(moved, data, min(size, capacity(data)))
        release(context, data, 0)
    return moved


cdef PyDataMem_Handler handler
strcpy(handler.name, "shmres")
handler.version = 1
handler.allocator.malloc, handler.allocator.calloc = allocate, allocate_zeroed
handler.allocator.realloc, handler.allocator.free = resize, release
cdef object recycler = PyCapsule_New(&handler, "mem_handler", NULL)


cdef cnp.ndarray new_result(cnp.dtype dtype, int rank, cnp.npy_intp* dims):
    cdef double size = dtype.itemsize   # which cannot overflow
    for axis in range(rank):
        size *= dims[axis]
    if size < LARGE:
        return new_array(dtype, rank, dims)
    usual = PyDataMem_SetHandler(recycler)
    try:
        return new_array(dtype, rank, dims)
    except (MemoryError, ValueError):   # numpy's error for a size beyond 63 bits
        shape = tuple([dims[axis] for axis in range(rank)])
        raise OutOfMemoryError(
            f"out of memory: a result of {dtype} with shape {shape} needs {size:,.0f} bytes; ask "
            f"for less at a time") from None
    finally:
        PyDataMem_SetHandler(usual)


cdef inline cnp.ndarray new_array(cnp.dtype dtype, int rank, cnp.npy_intp* dims):
    Py_INCREF(dtype)    # numpy takes the reference
    return <cnp.ndarray>PyArray_NewFromDescr(cnp.ndarray, dtype, rank, dims, NULL, NULL, 0, NULL)


def empty(tuple shape, cnp.dtype dtype):
    """`numpy.empty`, for results made in Python."""
    cdef cnp.npy_intp[64] dims
    if len(shape) > 64:
        raise ValueError(f"rank {len(shape)} is above numpy's limit of 64")
    for axis in range(len(shape)):
        dims[axis] = shape[axis]
    return new_result(dtype, len(shape), dims)
