cimport numpy as cnp


cdef cnp.ndarray new_result(cnp.dtype dtype, int rank, cnp.npy_intp* dims)
