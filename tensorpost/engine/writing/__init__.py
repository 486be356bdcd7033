"""The stages of `write`. `engine/writer.py` calls them in this order.

1. `flatten.py` walks the value once (`tree/`), and gives the tree's bytes and the leaves.
   `tiles.py` applies `dtype=` and `split=` on the way, and `refusals.py` words the errors.
2. `prepare.py` decides which leaves stay in the message and which go to the provider. `shrink.py`
   picks each leaf's encoding, and `forwarding.py` passes lazy arrays on by reference. A container
   that chooses its own bodies, as a checkpoint does, gets no provider, compression or delta.
3. `layout.py` gives each leaf its place in a body. The container then reads the bodies, and their
   digests are taken as it does. Unless it has an encoding, no array is read before this step.

`hashing.py` computes `digest` from the result of step 1.
"""
