from tensorpost.wire.nodes cimport ArrayNode

cdef bint _is_referenced(ArrayNode node) except -1
