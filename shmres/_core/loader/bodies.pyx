"""The raw bytes of objects, to tell quickly whether a random generator has moved."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.object cimport Py_TYPE, PyObject


def body_of(thing):
    """Its C struct, after the counts that all objects have. It is only fit to be compared."""
    cdef char* start = <char*><PyObject*>thing + sizeof(PyObject)
    return PyBytes_FromStringAndSize(start, Py_TYPE(thing).tp_basicsize - sizeof(PyObject))
