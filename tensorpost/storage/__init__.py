"""Folders on a disk or behind an fsspec URL, and the protocol by which writers commit to them.

A `Folder` holds files that appear whole or not at all. It knows nothing of what they mean.

Whatever is stored as several files, such as a sharded checkpoint or a topic, has one index that
names the others. A writer reads the index, writes its data files under names that nobody else
uses, and then replaces the index, but only if it still has the bytes that the writer read. That one
step is the commit: readers see the old files before it and the new ones after it. Of two writers
that read the same index, one wins and the other gets a `ConflictError`. Nobody holds a lock, so a
writer that is killed or frozen delays nobody.

    folders.py    `Folder`, whose `replace` is that conditional step
    commit.py     `Commit`, which also removes the files that no index can name any more
    indexes.py    the same step for a topic's index, in a `Store`, in memory or on a server
    store.py      `Store`, which keeps the bodies of messages as files
"""
