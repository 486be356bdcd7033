cpdef bint _holds(attributes, state) except -1
