"""The one way out and the one way in, for a value in any container."""
