"""`serve` and `connect`, with the mailbox and `Streamer` on top of them.

A `Server` is a `MemoryProvider` that other processes reach over HTTP. A `Connection` only dials
out, so it works from behind a firewall. Mail between them is an ordinary message whose arrays
travel by reference:

- To a peer, the server keeps the arrays and puts the message in its outbox (`outbox.py`). The peer
  polls for it, downloads the arrays, and reports how that went (`receiving.py`).
- To the server, the peer uploads the arrays and then posts the message (`sending.py`). It waits in
  the inbox (`inbox.py`) until the server's program receives it.

Every request may be repeated, since its answer may be lost: a poll takes nothing out of the outbox,
and the inbox drops a message whose ID it has seen. `routes.py` maps the requests to these parts.

A `Streamer` uses the mailbox for the arrays of another framework's payloads (`payloads.py`).
"""
