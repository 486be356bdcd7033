"""HTTP on the standard library, whose sockets read and write arrays in place."""
