from libc.stdint cimport uint32_t

from shmres._core.elements.cells cimport Cells, Stream
from shmres._core.elements.layout cimport Column, Layout


cdef list new_fixed_element(Layout layout, Column* columns)
cdef object finish_fixed_element(Layout layout, list arrays, Column* columns)
cdef object unpack_element(Layout layout, Cells* cells, uint32_t cell)
cdef object unpack_batch(Layout layout, Cells* cells, uint32_t* firsts, Py_ssize_t count, plan)
cdef object read_element(Layout layout, Cells* cells, Stream stream)
cdef object read_batch(Layout layout, Cells* cells, Stream* streams, Py_ssize_t count, plan)
