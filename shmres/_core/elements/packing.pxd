from shmres._core.elements.layout cimport Column, Layout


cdef Py_ssize_t describe(Layout layout, element, bint batched, Column* columns,
                         list owners) except -1
