"""Ways to store an array in fewer bytes. Each file has both directions of one."""
