"""Moving the bodies of messages, which hold the bytes of their large arrays.

A sender leaves a body with a `Provider` under a reference ID, and the message carries that ID and a
digest for each chunk. A receiver asks a `Source` for byte ranges of it. A transport is such a pair,
and needs to know nothing else: checking, retrying, progress and timeouts belong to the one download
loop, which serves files and in-memory messages too.

    provider.py, source.py   the two interfaces
    memory.py                `MemoryProvider`, and the ways in which a reference ends
    download.py              the loop; `chunks.py` maps chunks to targets, `worker.py` reads them
    retry.py                 which faults are tried again, and for how long
    lease.py                 telling a source, once, that a receiver is done
    relay.py, spool.py       serving a body that another provider holds
    http/                    the transport over HTTP
"""
