"""The numbers by which the walk knows its open nodes, and the objects in its memo."""

# What an open node is. DATA to BUILT are typed nodes, with one, two and three children.
ROOT, ITEMS, MAP, KEYS_AND_VALUES, MEMBERS = 0, 1, 2, 3, 4
DATA, CONTAINER, BUILT, TENSOR, COLUMNS = 5, 6, 7, 8, 9
# What a node lies in: a type that nothing may round, a pickle, a run, or a copy of a shared object.
IN_EXACT, IN_PICKLE, IN_RUN, IN_COPY = 1, 2, 4, 8
# Whether a reader has an object by now. An object's mark in the memo is its offset * 8 + its state.
UNREADY, READY, DONE, IN_COLUMNS = 0, 1, 2, 4
# In place of an object's number in the memo: it has none, or a repeat of it has been written.
UNNUMBERED, REPEATED = -1, -2
