cimport cython

from tensorpost.wire.specs cimport ArraySpec, is_shape, make_spec
from tensorpost.wire.table cimport Entry
from tensorpost.wire.tree_writer cimport TreeWriter

cdef int ENTRY


@cython.locals(spec=ArraySpec, position=Py_ssize_t, members=list, endings=dict, start=str, stop=str)
cpdef list json_members(list names, list specs, list order)
@cython.locals(spec=ArraySpec, tensors=dict, as_bytes=list, specs=dict, form=tuple)
cpdef tuple read_tensors(dict document, name)
@cython.locals(spec=ArraySpec)
cpdef object filled_size(dict tensors, name)
@cython.locals(
    spec=ArraySpec, found=dict, tensors=dict, is_numpy=bint, tree=TreeWriter, entries=list
)
cpdef tuple flat_dict(dict files, set for_numpy, dict listed)
