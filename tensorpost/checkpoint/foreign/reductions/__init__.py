"""How the pickled objects of each library map to tensorpost's built-in types.

Each file has a table `REDUCTIONS`, from the key of a name to a function that takes the `Call` of
that name and returns its replacement. The replacement is a node with the data that the type's codec
reads, and its parts may still be records, which are translated in turn. So no function here makes
the library's object, and the codec's checks apply as they do to a message.

A function raises `ValueError`, or fails on a missing part, if the record is not as it expects. The
value is then refused, unless `select=` leaves it out.
"""
