cdef class Binding:
    cdef readonly object decomposer, cls, name, aliases, version, subclasses, upgrade
    cdef readonly bint built_in, container, holds_lazies, two_phase
