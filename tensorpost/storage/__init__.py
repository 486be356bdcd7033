"""Folders on a disk or behind an fsspec URL, and `Store`."""
