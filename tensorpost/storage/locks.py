"""Advisory locks on open files, which end with the process that holds them."""

from __future__ import annotations

import sys

# Not at the first lock, which a background save takes: a process that is forked while another
# thread imports a module gets half of that module.
if sys.platform == "win32":  # pragma: no cover
    import msvcrt
else:
    import fcntl


def try_lock(descriptor: int) -> bool | None:
    """Take a lock. Return False if another holds it, and None if the file system has no locks.

    The descriptor must be open for writing, or NFS refuses.
    """
    if sys.platform == "win32":  # pragma: no cover
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except OSError as error:
            return False if isinstance(error, PermissionError) else None
        return True
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True
