"""The `tensorpost` command."""
