cimport cython

from tensorpost.arrays.leaves cimport Leaf
from tensorpost.registry.binding cimport Binding
from tensorpost.registry.node_types cimport container_parts, frees_recursively
from tensorpost.registry.shapes cimport Shape

cdef str PICKLE


@cython.final
cdef class Kind:
    cdef readonly object name, version
    cdef Binding binding
    cdef Py_ssize_t index
    cdef bint by_value, frees_recursively, is_array, is_exact, is_sealed, two_phase
    cdef bint has_exact_items, is_pickle

    cdef object decompose(self, value)
    @cython.locals(shape=Shape)
    cdef list children(self, data)
    @cython.locals(
        given=list, arguments=list, firsts=list, extras=list, children=list, has_arguments=bint
    )
    cdef list columns(self, list values)
