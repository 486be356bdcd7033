"""The message format. Nothing here does I/O, imports torch, or knows a registered class.

A message is a header, a table, a tree and the bytes of its arrays. `header` checks the first three
against their checksum, and `table` says where each array lies and what its `specs` are. `message`
puts those together as a `Message`, whose limits have been checked before anything is allocated.

The tree is the value's structure. `tree` has the codes of its nodes, `tree_writer` writes them and
`tree_reader` is their one parser. The parser makes either the value itself, or an *outline* of
`nodes` that can be searched and edited before any array is read. `paths` says how a path leads
through an outline, and `columns` is the form in which long lists of like values are held.

A message is untrusted. What its size does not bound, `budget` and `chains` do.
"""
