"""Versions of a value under a topic: `Publisher` stores them, and `Subscriber` follows them.

A topic is a set of files in a folder, a bucket or a server (`places.py`). Each rank has one index
(`index.py`, stored as `layout.py` says), which lists its parts of the recent versions. Every other
file is a message that holds one part in full, or as a delta from the part before. Such a file is
written once, before an index names it, so replacing the index is what commits a version.

An index is replaced only if it still is the one that the writer read, and it names its owner. So
each index has one writer at a time, and a writer that was displaced is told (`ownership.py`).
Ranks never talk to each other. A version has appeared when all their indexes hold parts that belong
together. Only `releases.py` decides this, for publishers and subscribers alike.

`publisher.py` turns a value into those files, by way of a steady copy of it (`snapshots.py`).
`subscriber.py` picks a version, and hands it to the engine as a container of chains. The engine
then reads it like any other value, and checks each array against the sum in the index.
"""
