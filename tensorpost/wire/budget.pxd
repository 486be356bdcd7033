cimport cython

cdef double _FREE, _HASH_COST, _PER_ARRAY_BYTE, _PER_TREE_BYTE
cdef object _get_current, _reset_current, _set_current
cdef tuple _CONTAINERS, _SIZED


@cython.final
cdef class Budget:
    cdef double _allowance, _reserved, _spent
    cdef object _limits
    cdef dict _results
    cdef list _tokens
    cdef readonly list at_exit
    cdef public bint shares

    cpdef object enter(self)
    cpdef object leave(self)
    cpdef object settle(self, double tree_bytes, double array_bytes)
    cpdef object spend(self, double cost)


cdef double _allowance(double tree_bytes, double array_bytes) except -1
cpdef Budget current_budget()
cpdef bint is_large(part) except -1
cdef object _size_of(part)


@cython.final
cdef class _Weighing:
    cdef object value, parts
    cdef double cost
    cdef Py_ssize_t height


@cython.locals(known=dict, stack=list, top=_Weighing, found=_Weighing)
cdef Py_ssize_t _weigh(Budget budget, parts, bint hashes) except -1
cdef _Weighing _opened(Budget budget, value, bint hashes)
