"""Memory and bytes, with no knowledge of the format or of any array library.

An array's bytes are never gathered in one place. A `ByteReader` gives any range of them, and a
`ByteWriter` takes any range (`access.py`). A body joins readers into one long byte string that is
cut into chunks (`body.py`), and each chunk has a digest (`digests.py`).

Large copies and digests run on short-lived threads. A `Fence` makes sure that none of them touches
the caller's memory once the call has ended (`threads.py`). `memory.py` and `cursor.py` reach memory
by address, so whoever holds an address must also hold its owner.
"""
