"""The message format. Nothing here does I/O or imports torch."""
