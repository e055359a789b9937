"""What a queue's elements look like, in the form that the copying code needs.

The schema, in Python, has the rules and the messages. The core only recognises values that are
already right, and hands every other to the schema to convert or refuse.
"""

from cpython.dict cimport PyDict_GetItemWithError
from cpython.ref cimport Py_INCREF, PyObject
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM

cnp.import_array()

COMPONENT_LIMIT = MAX_COMPONENTS
cdef dict BLOB_FORMS = {"bytes": BYTES, "str": TEXT, "object": OBJECT, "pickle": ANY}


cdef class Unreadable(Exception):
    """One element of a claim cannot be read, and must not go back: its caller gets `error`."""

    def __init__(self, Py_ssize_t row, error):
        self.row, self.error = row, error


cdef class Component:
    def __init__(self, spec):
        self.spec = spec
        self.dtype = spec.dtype
        self.scalar_type = spec.dtype.type
        self.is_small_number = (spec.shape == () and spec.dtype.itemsize <= 8
                                and cnp.PyTypeNum_ISNUMBER(self.dtype.type_num))
        self.rank = -1 if spec.shape is None else len(spec.shape)
        for axis in range(self.rank):
            self.dims[axis] = -1 if spec.shape[axis] is None else spec.shape[axis]
        if spec.fixed_bytes is not None:
            self.form, self.size = FIXED, spec.fixed_bytes
        elif spec.is_ragged:
            self.form, self.size = RAGGED, spec.dtype.itemsize
        else:
            self.form = BLOB_FORMS[spec.type_name]
            self.size, self.rank, self.dims[0] = 1, 1, -1

    cdef bint matches(self, value, int batch_dims) noexcept:
        """Whether `value` is an array of this dtype and shape, each of its rows contiguous."""
        if not cnp.PyArray_CheckExact(value):
            return False
        cdef cnp.ndarray array = <cnp.ndarray>value
        cdef int rank = cnp.PyArray_NDIM(array) - batch_dims, axis
        if rank < 0 or (self.rank >= 0 and rank != self.rank):
            return False
        if <void*>cnp.PyArray_DESCR(array) != <void*>self.dtype:
            if not cnp.PyArray_EquivTypes(array.descr, self.dtype):
                return False
        cdef cnp.npy_intp* dims = cnp.PyArray_DIMS(array) + batch_dims
        for axis in range(self.rank):
            if self.dims[axis] >= 0 and self.dims[axis] != dims[axis]:
                return False
        if cnp.PyArray_IS_C_CONTIGUOUS(array):
            return True
        cdef cnp.npy_intp stride = cnp.PyArray_ITEMSIZE(array)
        for axis in range(rank - 1, -1, -1):
            if dims[axis] != 1 and cnp.PyArray_STRIDE(array, batch_dims + axis) != stride:
                return False
            stride *= dims[axis]
        return True


cdef class Layout:
    def __init__(self, schema):
        self.schema = schema
        self.components = tuple([Component(spec) for spec in schema.components])
        self.names = schema.names
        self.count = len(self.components)
        for index in range(self.count):
            self.pointers[index] = <void*>self.components[index]
        self.chained = not schema.is_fixed
        self.fixed_bytes = schema.fixed_bytes

    cdef tuple split(self, element):
        """An element's or a batch's values, by component."""
        cdef PyObject* value
        if self.names is None:
            if self.count == 1:
                return (element,)
            if type(element) is tuple and len(<tuple>element) == self.count:
                return <tuple>element
        elif type(element) is dict and len(<dict>element) == self.count:
            values = PyTuple_New(self.count)
            for index in range(self.count):
                value = PyDict_GetItemWithError(element, self.names[index])
                if value == NULL:
                    break
                Py_INCREF(<object>value)
                PyTuple_SET_ITEM(values, index, <object>value)
            else:
                return values
        return self.schema.split(element)

    cdef object join(self, list values):
        if self.names is not None:
            return {self.names[index]: values[index] for index in range(self.count)}
        return values[0] if self.count == 1 else tuple(values)
