"""`Publisher` and `Subscriber`. docs/versions.md describes what is stored."""
