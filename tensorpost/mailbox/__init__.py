"""Servers and connections, with the mailbox and `Streamer` on top of them."""
