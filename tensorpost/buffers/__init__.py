"""Raw memory, byte readers and writers, bodies, digests and threads."""
