"""Bodies over HTTP, on the standard library, whose sockets read and write arrays in place.

A download is a `GET` with a range, so any web server can be a source (`source.py`). Our own server
also counts receivers (`ranges.py`) and takes uploads that resume (`uploads.py`, `uploader.py`).

On the server, `listener.py` gives each connection a thread, `request.py` parses its requests, and
`access.py` names the peer. On the client, `client.py` pools connections and follows proxies and
redirects. docs/format-http.md lists the routes.
"""
