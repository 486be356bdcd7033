"""How the elements of each kind of array are read and written.

The engine never touches an array. It asks the array's `ArrayBackend` for a `Leaf`, which gives the
array's spec and reads or writes any range of its bytes, whatever its strides and its device. For a
message that is being read, the backend makes the new arrays. numpy, torch and JAX have a backend
each, and `libraries` finds one by name without importing the others.

Some leaves stand for arrays that are not in memory as they travel: a cast array, a `Deferred` one,
or a `Lazy` that has not been downloaded. `views` finds the arrays that lie inside others, and
`attributes` has the rule for what a program has set on a tensor.
"""
