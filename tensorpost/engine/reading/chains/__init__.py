"""Reading a value that is stored as a full copy and a chain of deltas.

The read is planned like any other: the newest message's tree says which arrays there are, and the
engine gives each a destination. Only the delivery differs, and it goes an entry at a time.

Nothing is assumed of what an array holds. Its checksum says which version that is, if any, so a
reader that is new, restarted, interrupted or has drifted is no special case. For each entry,
`routes.py` finds the cheapest way from what is at hand to the wanted sum. `stored.py` downloads the
parts of the files that those routes name. `follower.py` applies them, and checks every array that
it wrote against the sum before the read may return. `container.py` presents all this to `read`.

An entry is patched in its destination if that is an array of the entry's shape and dtype. Such an
array is also the base of the next read, so the reader holds no copy of its own. Only an entry that
is cast, or wanted in part, follows the versions in a private `Copy`.

A chunk is a piece of a body, and a block is a piece of one array. A sum is the digest of the
digests of an array's blocks. A fingerprint takes its place on a device. A checksum is either.
"""
