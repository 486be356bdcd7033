"""Files and streams: `save` and `load`, `write` and `read`."""
