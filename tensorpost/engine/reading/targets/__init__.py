"""What `into.py` needs to know about the kinds of target.

`modules.py` makes a torch module end as its `load_state_dict` would leave it. It asks `loaders.py`
which of the module's own code takes part, and `snapshots.py` guards against that code.
`meta.py` gives memory to meta tensors, and `stranded.py` finds those that no state dict holds.
`wholes.py` sets the values that cannot be filled array by array, `overlaps.py` finds arrays that
share memory, and `mismatches.py` words the errors.
"""
