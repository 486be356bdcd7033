"""Messages: `encode` and `decode`, with their forms for frames, streams and asyncio.

Each call here checks its options into a config, and hands the engine a container that says where
the message lies: in one `bytes` object or a list of frames (`encoder.py`, `decoder.py`), or on a
stream (`streams.py`). The calls for asyncio run those on a thread (`asynchronous.py`).

`inspector.py` describes a message without decoding it, and `deltas.py` keeps the last version of a
value, so that each message can be a delta from it.
"""
