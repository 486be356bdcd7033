"""The one walk over a value that is being written. `flatten` is its only caller.

`walker` goes through the value depth first and writes the tree's bytes as it goes. It does not
recurse: `stack` keeps the nodes that are open, from which a path can be read at any time. `stack`
also has the one memo, which knows every mutable object and instance that has been met. When one is
met again, a repeat is written, and an anchor is put in front of the first copy at the end.

Strings, numbers, tuples and frozen sets have no identity, so the bytes never depend on how Python
interned them. `equality` finds the large ones that are equal, so that each is written once.

`runs` lays out a long list of like values as columns, and each column is a list that goes through
the walk again. `entries` gives each array its entry of the table, and `sets` gives the members of
a set an order that is the same in every process.
"""
