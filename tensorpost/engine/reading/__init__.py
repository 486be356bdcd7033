"""The stages of `read`. `engine/reader.py` calls them in this order.

1. `types.py` looks up the message's type names, and the tree is parsed into an outline.
2. `joining.py` joins the outlines of ranks, and `editing.py` applies `select=` and `rename=`.
   `replicas.py` checks that the ranks agree, by the checksums of `sums.py`.
3. Each array gets a destination: its place in the target (`into.py`, with `targets/`), or a new
   array (`receiver.py`). The result is a list of reads, each of which says "this box of that entry
   goes there". `tiling.py` picks the tiles for a box, and `views.py` reads a view from its parent.
4. `bases.py` checks the base of each delta. Up to here, nothing has been written. A topic skips
   this step, since `chains/` finds its bases by their checksums.
5. `plan.py` runs the reads as one download. Plain bytes go straight to an address (`direct.py`),
   and any others through `blocks.py`, which decodes, casts and scatters them. `on_device.py` reads
   device memory, and `chains/` reads a version of a topic.
6. `values.py` builds the value, and `items.py` makes the target's other items follow it for `pull`.

With `lazy=True`, `lazy.py` builds the value after step 2, and does the rest at each fetch
(`fetching.py`). A read that wants all of one message as it is needs no outline: its arrays come
first, and `values.py` then parses the tree straight into the value.
"""
