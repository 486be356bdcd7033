cimport cython

from tensorpost.arrays.leaves cimport Leaf
from tensorpost.buffers.collector cimport pause, resume
from tensorpost.engine.writing.tree.entries cimport Entries
from tensorpost.engine.writing.tree.kinds cimport Kind
from tensorpost.engine.writing.tree.walker cimport Walker

cdef object VERSION, _MAX_BYTES, _NO_VIEWS
cdef Py_ssize_t MAX_CHAIN, _MAX_ARRAYS


@cython.final
cdef class Flattened:
    cdef readonly bytes tree
    cdef readonly object version, types, exact, tile_order, views, paths
    cdef readonly list leaves


@cython.locals(walker=Walker)
cpdef Flattened flatten(value, config, substitute=*, bint named=*, bint for_digest=*)
@cython.locals(is_paused=bint)
cdef Flattened _flattened(Walker walker, value, config)
@cython.locals(again=Walker)
cdef Walker _walked(Walker walker, value)
@cython.locals(walker=Walker, number=Py_ssize_t)
cdef Walker _with_pickles(Walker survey, config)
@cython.locals(entries=Entries, flat=Flattened)
cdef Flattened _finished(Walker walker)
@cython.locals(leaf=Leaf, kind=Kind)
cdef int _check_as_a_reader(Walker walker, Flattened flat) except -1
