"""Thin, optional modules over the public names of tensorpost."""
