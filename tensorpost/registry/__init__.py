"""Decides which types may travel, and how each is taken apart and put together again.

A message names its types, and a name is only a key into the receiver's `Registry`. The registry
maps each type and name to a `Binding`, which is a `Decomposer` with its name and version. The
built-in decomposers live in `tensorpost.codecs`, and `builtin` loads them when they are first met.

A class that is registered without a decomposer gets one from `automatic`. Those decomposers only
lay out the data: `records`, `models`, `instances`, `reduced`, `exceptions`, `array_subclasses` and
`torch_modules` each do so for one kind of class. Whenever the class's own code must run, they call
its `Restorer`, which makes the calls that pickle would make. Four things stand around those calls:

- `attributes` keeps a message from replacing a method;
- `guard` fails the decode if the code evaluates text or reaches the system;
- `safeguards` checks the state that a library's compiled code would trust;
- `withheld` keeps the functions in a message from being called before decoding ends.

`advice` words the errors for what is not registered, and `hazards` says what it must not offer.
"""
