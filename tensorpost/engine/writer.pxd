cimport cython

from tensorpost.buffers.collector cimport pause, resume
from tensorpost.engine.writing.flatten cimport Flattened, flatten
from tensorpost.engine.writing.layout cimport Layout
from tensorpost.engine.writing.prepare cimport prepare_flat

cdef Py_ssize_t MANY


@cython.locals(flat=Flattened, only_computes=bint, is_paused=bint)
cpdef object write(value, config, container)
@cython.locals(layout=Layout)
cdef object _stored(Flattened flat, config, container)
