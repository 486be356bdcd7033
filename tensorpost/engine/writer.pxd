cimport cython

from tensorpost.engine.writing.flatten cimport Flattened, flatten
from tensorpost.engine.writing.layout cimport Layout
from tensorpost.engine.writing.prepare cimport prepare_flat


@cython.locals(flat=Flattened, layout=Layout)
cpdef object write(value, config, container)
