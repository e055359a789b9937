"""Telling whether Python objects have changed, quickly enough to ask after every batch."""

from cpython.bytearray cimport PyByteArray_AS_STRING
from cpython.object cimport Py_TYPE, PyObject
from libc.stdint cimport uintptr_t
from libc.string cimport memcmp, memcpy


cdef class Watch:
    """`has_changed` is since it was last asked, or else made."""

    cpdef bint has_changed(self) except -1:
        return True


cdef class Bodies(Watch):
    """The C structs of objects, after the counts that all have, and one attribute of the first."""

    cdef tuple objects
    cdef list copies
    cdef str name
    cdef object value

    def __init__(self, tuple objects, str name="__class__"):
        self.objects, self.copies, self.name = objects, [bytearray() for _ in objects], name
        self.has_changed()

    cpdef bint has_changed(self) except -1:
        value = getattr(self.objects[0], self.name)
        cdef bint has_changed = value is not self.value
        self.value = value
        for one, copy in zip(self.objects, self.copies):
            has_changed |= update(copy, <char*><PyObject*>one + sizeof(PyObject),
                                  Py_TYPE(one).tp_basicsize - sizeof(PyObject))
        return has_changed


cdef class Tensors(Watch):
    """The bytes of the tensor that a function gives, which always has the same size."""

    cdef object get
    cdef bytearray copy
    cdef Py_ssize_t size

    def __init__(self, get):
        self.get, self.copy, self.size = get, bytearray(), get().nbytes
        self.has_changed()

    cpdef bint has_changed(self) except -1:
        tensor = self.get()
        return update(self.copy, <char*><uintptr_t>tensor.data_ptr(), self.size)


cdef class Vacancies(Watch):
    """Whether any of some dicts has a new key, or a value for one that was None, at all."""

    cdef list dicts, vacant
    cdef Py_ssize_t count

    def __init__(self, list dicts):
        self.dicts, self.count = dicts, sum(map(len, dicts))
        self.vacant = [(one, key) for one in dicts for key, value in one.items() if value is None]

    cpdef bint has_changed(self) except -1:
        cdef Py_ssize_t count = 0
        cdef dict one
        for one, key in self.vacant:
            if one.get(key) is not None:
                return True
        for one in self.dicts:
            count += len(one)
        return count != self.count


cdef bint update(bytearray copy, const char* data, Py_ssize_t size) except -1:
    if len(copy) != size:
        copy[:] = data[:size]
    elif memcmp(PyByteArray_AS_STRING(copy), data, size) == 0:
        return False
    memcpy(PyByteArray_AS_STRING(copy), data, size)
    return True
